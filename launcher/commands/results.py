"""The commands that score, try and ship a result: `eval`, `predict` and `export`."""

import os
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

import typer

from shardrun.launcher.commands.arguments import JsonFlag, RunArgument, print_json
from shardrun.trainer.config.errors import UserError

BaseFlag = Annotated[bool, typer.Option("--base", help="Use the model that the run began from.")]
CheckpointOption = Annotated[
    str | None, typer.Option("--checkpoint", metavar="STEP|FOLDER", help="Use this checkpoint, not final/.")
]


def _without_progress_bars() -> None:
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")


def eval_command(
    run: RunArgument,
    overrides: Annotated[
        list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Such as eval.hooks.")
    ] = None,
    data: Annotated[
        list[str] | None, typer.Option("--data", help="Score these rows, not the run's own.")
    ] = None,
    base: BaseFlag = False,
    checkpoint: CheckpointOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Score a run's model.

    \b
    shardrun eval runs/chat
    shardrun eval runs/chat --base --data test.jsonl eval.hooks=[rouge]
    """
    _without_progress_bars()
    from shardrun.launcher.results import job_of
    from shardrun.launcher.scoring import score_run
    from shardrun.trainer.config.run_folder import RunFolder

    folder = RunFolder.open(run)
    with redirect_stdout(sys.stderr):
        scores, output = score_run(folder, job_of(folder, overrides or ()), data or [], checkpoint, base)
    if as_json:
        return print_json(scores)
    width = max(map(len, scores))
    for name, value in scores.items():
        print(f"{name:<{width}}  {'not finite' if value is None else format(value, '.5g')}")
    return print(f"Written to {output}")


def predict_command(
    run: RunArgument,
    prompt: Annotated[
        str | None, typer.Argument(help="The input. Absent, and with no --file: a conversation.")
    ] = None,
    context: Annotated[
        str | None,
        typer.Option("--context", "--pair", help="The question's context, or a pair's second text."),
    ] = None,
    file: Annotated[Path | None, typer.Option(help="Inputs, one a row. Prints a JSON line for each.")] = None,
    base: BaseFlag = False,
    checkpoint: CheckpointOption = None,
    max_new_tokens: Annotated[int | None, typer.Option(min=1, help="Absent: eval.max_new_tokens.")] = None,
    num_beams: Annotated[int | None, typer.Option(min=1, help="Absent: eval.num_beams.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Ask a run's model.

    \b
    shardrun predict runs/chat "Why is the sky blue?"
    shardrun predict runs/qa "Who wrote it?" --context "It was written by nobody."
    shardrun predict runs/intents --file tickets.csv > intents.jsonl
    """
    _without_progress_bars()
    from shardrun.launcher.results import job_for_result, job_of, label_names
    from shardrun.trainer.config.run_folder import RunFolder, to_json

    if prompt is not None and file:
        raise UserError("A prompt and --file are two inputs. Pass one.")
    folder, screen = RunFolder.open(run), sys.stdout
    asked = {"eval.max_new_tokens": max_new_tokens, "eval.num_beams": num_beams}
    job = job_of(folder, {key: value for key, value in asked.items() if value})
    with redirect_stdout(sys.stderr), job_for_result(folder, job, checkpoint, base) as loaded:
        from shardrun.launcher.predicting import Predictor

        predictor = Predictor(loaded, label_names(folder))
        for _ in predictor.from_file(file) if file else ():
            pass  # A bad row is found before the model loads.
        typed = [] if prompt is None else [predictor.typed(prompt, context)]
        predictor.load()
        with redirect_stdout(screen):
            if file and as_json:
                print_json(list(predictor.answers(predictor.from_file(file))))
            elif file:
                for answer in predictor.answers(predictor.from_file(file)):
                    print(to_json(answer), flush=True)
            elif typed:
                (answer,) = predictor.answers(typed)
                print_json(answer) if as_json else print(predictor.task.in_words(answer))
            else:
                predictor.converse(context)


def export_command(
    run: RunArgument,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="Absent: a folder in RUN/exports.")] = None,
    merge: Annotated[bool, typer.Option("--merge", help="Merge the adapter into the base weights.")] = False,
    checkpoint: CheckpointOption = None,
    push: Annotated[bool, typer.Option("--push", help="Push it to the job's export.hub.")] = False,
    hub: Annotated[
        str | None, typer.Option(metavar="OWNER/NAME", help="Push it to this Hub repository.")
    ] = None,
    public: Annotated[bool, typer.Option("--public", help="Make a new repository public.")] = False,
) -> None:
    """Write a run's adapter or model as safetensors, with its card. Needs no GPU.

    \b
    shardrun export runs/chat --merge --out my-model
    shardrun export runs/chat --checkpoint 120 --hub me/my-model
    """
    _without_progress_bars()
    from shardrun.launcher.exporting import export_run
    from shardrun.trainer.config.run_folder import RunFolder

    export_run(RunFolder.open(run), out, merge, checkpoint, push or hub is not None, hub, public)
