"""`shardrun export --gguf`: a file for llama.cpp and Ollama, and the proof that it answers as the trained model does.

`exporting` is the order of the work. `llama_cpp` finds and runs llama.cpp's own converter and quantizer, and `server`
its server. `cases` picks the rows to compare on, `check` compares, and `modelfile` writes Ollama's file.
"""
