"""The commands that use a trained model: `eval`, `predict` and `export`."""

import os
import sys
from contextlib import ExitStack, nullcontext, redirect_stdout
from pathlib import Path
from typing import Annotated

import typer

from shardrun.launcher.commands.arguments import JsonFlag, RunArgument, print_json
from shardrun.trainer.run.progress import activity, counted
from shardrun.trainer.util.errors import UserError

ModelArgument = Annotated[
    str, typer.Argument(metavar="RUN", help="A run's folder, an exported folder or a Hub id.")
]
BaseFlag = Annotated[bool, typer.Option("--base", help="Use the model that the run began from.")]
CheckpointOption = Annotated[
    str | None, typer.Option("--checkpoint", metavar="STEP|FOLDER", help="Use this checkpoint, not final/.")
]


def _without_progress_bars() -> None:
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")


def eval_command(
    run: ModelArgument,
    overrides: Annotated[
        list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Such as eval.hooks.")
    ] = None,
    data: Annotated[
        list[str] | None, typer.Option("--data", help="Score these rows, not the run's held-out ones.")
    ] = None,
    base: BaseFlag = False,
    checkpoint: CheckpointOption = None,
    server: Annotated[
        str | None, typer.Option(metavar="URL", help="Score this OpenAI-compatible server's answers.")
    ] = None,
    server_model: Annotated[
        str | None, typer.Option(metavar="NAME", help="The model to ask for, if the server has several.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Evaluate a run's model, an export, a model on the Hub or a server.

    \b
    shardrun eval runs/chat
    shardrun eval runs/chat --base --data test.jsonl eval.hooks=[rouge]
    shardrun eval runs/chat --server http://localhost:8000/v1
    """
    _without_progress_bars()
    from shardrun.launcher.results.scoring import open_for_scoring, score_subject
    from shardrun.trainer.util.text_table import format_table, visible

    with redirect_stdout(sys.stderr):
        subject = open_for_scoring(run, overrides or ())
        scores, output = score_subject(subject, data or [], checkpoint, base, server, server_model)
    if as_json:
        return print_json(scores)
    rows = [(name, "not finite" if value is None else f"{value:.5g}") for name, value in scores.items()]
    print(format_table(rows))
    return print(f"Written to {visible(str(output))}")


def predict_command(
    run: ModelArgument,
    prompt: Annotated[
        str | None, typer.Argument(help="The input. Without it or --file, a chat starts.")
    ] = None,
    context: Annotated[
        str | None,
        typer.Option("--context", "--pair", help="The question's context, or a pair's second text."),
    ] = None,
    file: Annotated[
        Path | None, typer.Option(help="Inputs, one per row. Prints a JSON line for each.")
    ] = None,
    encoding: Annotated[
        str | None, typer.Option(help="The encoding of --file. Default: data.encoding, or detected.")
    ] = None,
    base: BaseFlag = False,
    checkpoint: CheckpointOption = None,
    max_new_tokens: Annotated[int | None, typer.Option(min=1, help="Default: eval.max_new_tokens.")] = None,
    num_beams: Annotated[int | None, typer.Option(min=1, help="Default: eval.num_beams.")] = None,
    system: Annotated[
        str | None, typer.Option(help="The system prompt, where an input has none. Default: data.system.")
    ] = None,
    tools: Annotated[
        str | None, typer.Option(metavar="FILE|JSON", help="The tools to offer, where an input has none.")
    ] = None,
    temperature: Annotated[
        float | None, typer.Option(min=0, help="Default: 0, which is greedy, or 0.8 with --samples.")
    ] = None,
    samples: Annotated[int, typer.Option(min=1, max=1000, help="Answers to draw for each input.")] = 1,
    trust_remote_code: Annotated[
        bool, typer.Option("--trust-remote-code", help="Let the model's repository run its own code.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Predict with a run's model, an export or a model on the Hub: on a prompt, on a file or in a chat.

    \b
    shardrun predict runs/chat "Why is the sky blue?" --samples 3
    shardrun predict runs/qa "Who wrote it?" --context "It was written by nobody."
    shardrun predict runs/intents --file tickets.csv > intents.jsonl
    """
    _without_progress_bars()
    from shardrun.launcher.results.subjects import open_subject
    from shardrun.trainer.run.files import to_json

    if prompt is not None and file:
        raise UserError("A prompt and --file are two inputs. Pass one.")
    asked = {"eval.max_new_tokens": max_new_tokens, "eval.num_beams": num_beams, "data.encoding": encoding}
    given = {
        key: value for key, value in (asked | {"model.trust_remote_code": trust_remote_code}).items() if value
    }
    subject, screen = open_subject(run, given), sys.stdout
    with redirect_stdout(sys.stderr), ExitStack() as stack:
        with activity("Loading the model"):
            from shardrun.launcher.results.predicting import Asking, LoadedModel

            asking = Asking(system, tools, temperature, samples)
            asking.check(subject.job)
            model = LoadedModel(
                stack.enter_context(subject.as_loaded(checkpoint, base)), subject.label_names, asking
            )
            # A bad row is found before the model loads.
            count = sum(1 for _ in model.from_file(file)) if file else 0
            prompts = [] if prompt is None else [model.encode_input(prompt, context)]
            model.load()
        with redirect_stdout(screen):
            if file and as_json:
                with activity("Predicting"):
                    answers = list(counted(model.answers(model.from_file(file)), count, "rows"))
                print_json(answers)
            elif file:
                with nullcontext() if screen.isatty() else activity("Predicting"):
                    for answer in counted(model.answers(model.from_file(file)), count, "rows"):
                        print(to_json(answer), flush=True)
            elif prompts and as_json:
                print_json(next(model.answers(prompts)))
            elif prompts:
                model.show(prompts[0])
            else:
                model.converse(context)


def export_command(
    run: RunArgument,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="Default: a folder in RUN/exports.")] = None,
    merge: Annotated[bool, typer.Option("--merge", help="Merge the adapter into the base weights.")] = False,
    gguf: Annotated[
        str | None, typer.Option(metavar="TYPE", help="A GGUF file, such as Q8_0 or Q4_K_M, and a Modelfile.")
    ] = None,
    llama_cpp: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="llama.cpp's folder. Default: SHARDRUN_LLAMA_CPP, or the PATH."),
    ] = None,
    check: Annotated[bool, typer.Option(help="Compare the GGUF file with the trained model.")] = True,
    checkpoint: CheckpointOption = None,
    push: Annotated[bool, typer.Option("--push", help="Push it to the job's export.hub.")] = False,
    hub: Annotated[
        str | None, typer.Option(metavar="OWNER/NAME", help="Push it to this Hub repository.")
    ] = None,
    public: Annotated[
        bool, typer.Option("--public", help="Make a new repository public, or allow one that is.")
    ] = False,
    dtype: Annotated[
        str | None,
        typer.Option(metavar="TYPE", help="bf16, fp16 or fp32, for a full model. Default: the run's."),
    ] = None,
) -> None:
    """Write a run's adapter or model as safetensors or GGUF, with its card. Needs no GPU.

    \b
    shardrun export runs/chat --merge --out my-model
    shardrun export runs/chat --gguf Q8_0 --out my-gguf
    shardrun export runs/chat --checkpoint 120 --hub me/my-model
    """
    _without_progress_bars()
    from shardrun.launcher.results.exporting import ExportRequest, export_run
    from shardrun.trainer.run.folder import RunFolder

    request = ExportRequest(out, merge, checkpoint, gguf, llama_cpp, check, push, hub, public, dtype)
    export_run(RunFolder.open(run), request)
