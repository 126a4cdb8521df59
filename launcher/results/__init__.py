"""Uses a trained model: `shardrun eval` (`scoring`), `predict` (`predicting`) and `export` (`exporting`).

`subjects` opens the run, export or Hub id that the user names. `models` finds the model to load from a run, and
`unchanged` checks that the run's tokenizer, data and objective have not changed since training. `server_scoring` scores
a server's answers. `gguf` exports for llama.cpp and Ollama.
"""
