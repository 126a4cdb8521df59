"""The commands for before a run: `plan`, `hardware` and `doctor`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from shardrun.launcher.commands.arguments import (
    DataOption,
    JobWords,
    JsonFlag,
    ModelOption,
    print_json,
    split_words,
)
from shardrun.trainer.run.progress import activity
from shardrun.trainer.util.errors import Exit, UserError

HardwareOption = Annotated[
    str | None,
    typer.Option(
        "--hardware",
        metavar="NAME|FILE",
        help="Such as a100-80gb, 8xh100-80gb, 4x8xh100-80gb or t4-small, or a saved profile.",
    ),
]


def plan_command(
    words: JobWords = None,
    model: ModelOption = None,
    data: DataOption = None,
    hardware: HardwareOption = None,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="Write the files of a run here.")] = None,
    main_address: Annotated[
        str | None, typer.Option(help="With --out and several nodes: the first node's address.")
    ] = None,
    read_data: Annotated[bool, typer.Option(help="Tokenize the data, to plan for its real lengths.")] = True,
    as_json: JsonFlag = False,
) -> None:
    """Say whether a job fits, how it will run and why. Loads no weights.

    \b
    shardrun plan job.yaml
    shardrun plan --model Qwen/Qwen2.5-7B --hardware 8xa100-80gb lora=false
    """
    from shardrun.launcher.hardware import detect_hardware, load_hardware
    from shardrun.launcher.planning.dry_run import load_job_for_plan, plan_only
    from shardrun.launcher.runs.plan_files import write_plan_files

    job = load_job_for_plan(*split_words(words), model=model, data=data)
    with activity("Planning"):
        plan = plan_only(job, load_hardware(hardware) if hardware else detect_hardware(), read_data)

    from shardrun.launcher.planning.planner import print_plan, require_fit

    if as_json:
        print_json(plan.model_dump(mode="json"))
    else:
        print_plan(plan)
    sys.stdout.flush()
    require_fit(plan)
    if out:
        print(write_plan_files(job, plan, out, main_address), file=sys.stderr if as_json else sys.stdout)


def hardware_command(
    name: Annotated[
        str | None, typer.Argument(help="A name from the catalogue. Default: this machine.")
    ] = None,
    partition: Annotated[str | None, typer.Option(help="Describe a Slurm partition.")] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Save the profile, for --hardware.")
    ] = None,
    list_names: Annotated[bool, typer.Option("--list", help="List the catalogue, cheapest first.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Show the GPUs, cores, memory and libraries that a plan starts from.

    \b
    shardrun hardware --out node.json
    shardrun hardware --partition gpu
    """
    from shardrun.launcher.hardware import load_hardware
    from shardrun.launcher.hardware.catalogue import basic_entries
    from shardrun.launcher.hardware.profile import describe_hardware, list_hardware
    from shardrun.launcher.hardware.remembered import profile_this_machine
    from shardrun.trainer.run.files import write_json

    if list_names and as_json:
        return print_json([entry.model_dump(mode="json") for entry in basic_entries()])
    if list_names:
        return print(list_hardware(basic_entries()))
    if partition:
        from shardrun.launcher.hardware.partition import partition_hardware

        profile = partition_hardware(partition)
    else:
        profile = load_hardware(name) if name else profile_this_machine()
    if out and out.is_file() and out.stat().st_size:
        try:
            load_hardware(str(out))
        except UserError:
            raise UserError(f"{out} exists, and is not a saved profile. Give --out another file.") from None
    if out:
        try:
            write_json(out, profile.model_dump(mode="json"))
        except OSError as error:
            raise UserError(f"Cannot write {out}: {error.strerror}. Give --out another file.") from None
    return print_json(profile.model_dump(mode="json")) if as_json else print(describe_hardware(profile))


def doctor_command(
    processes: Annotated[
        int | None,
        typer.Option(min=1, help="Ranks on each node. Default: one per GPU, or 2 on a CPU."),
    ] = None,
    train: Annotated[
        bool,
        typer.Option(
            "--train", help="Train tiny models through each backend and kernel, against a plain loop."
        ),
    ] = False,
    only: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="With --train: just this run. May be repeated.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Check that this machine, or this Slurm allocation, is able to train.

    \b
    shardrun doctor
    shardrun doctor --train
    salloc --nodes 2 --gres gpu:8 shardrun doctor
    """
    from shardrun.launcher.diagnostics.doctor import describe_finding, examine
    from shardrun.launcher.diagnostics.training_check import check_training

    if only and not train:
        raise UserError("--only chooses among the runs of --train. Add --train.")
    findings = []
    for finding in check_training(processes, only or ()) if train else examine(processes):
        findings.append(finding)
        if not as_json:
            print(describe_finding(finding), flush=True)
    able = all(finding.state != "failed" for finding in findings)
    if as_json:
        print_json({"ok": able, "checks": [finding._asdict() for finding in findings]})
    raise typer.Exit(Exit.DONE if able else Exit.REFUSED)
