"""Using a trained model: `shardrun eval` (`scoring`), `predict` (`predicting`) and `export` (`exporting`).

`subjects` opens what the user names: a run, an export or a Hub id. In a run, `models` finds `final/`, a checkpoint
or the model that it began from, and `unchanged` checks that a run is scored with what it was trained with.
`server_scoring` puts the rows to a server instead, through `http_json`. `gguf` exports for llama.cpp and Ollama.
"""
