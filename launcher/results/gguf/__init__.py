"""`shardrun export --gguf`: writes a file for llama.cpp and Ollama, and checks it against the trained model.

Start at `exporting`. `llama_cpp` finds and runs llama.cpp's converter and quantizer, and `server` runs its server.
`cases` picks the rows to compare on, `check` compares, and `modelfile` writes Ollama's Modelfile.
"""
