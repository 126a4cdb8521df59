import subprocess
from dataclasses import replace

import pytest

from shardrun.launcher.cluster.batch_script import with_plain_options
from shardrun.launcher.cluster.requeueing import RequeueRecord, write_record
from shardrun.slurm.script import BatchScript, log_pattern, refuse_secrets, render
from shardrun.trainer.run.folder import RunFolder
from shardrun.trainer.util.errors import UserError
from shardrun.trainer.util.secrets import HIDDEN, without_secrets
from support.models.workloads import job_with
from support.runs import BIN

AWKWARD = """/runs/a b"c' %j $(touch ran) `touch ran` #; é!"""
SCRIPT = BatchScript(
    run=AWKWARD,
    options={"job-name": 'say "hi"', "exclusive": True, "requeue": False, "mail-type": "END,FAIL"},
    python="/opt/my env/python",
    workdir="/home/me",
    setup=["module load cuda"],
    environment={"HF_HOME": "/scratch/$USER"},
    mounts=["/home/me", "/my data"],
    gpu_flag="--nv",
    own_clock=("TIMES", 600),
)


def words_of(script, expression, folder):
    """What bash makes of the script's assignments."""
    lines = [
        line
        for line in render(script).splitlines()
        if line.startswith(("run=", "export ", "shardrun=", "srun"))
    ]
    program = "\n".join([*lines, f"printf '%s\\n' {expression}"])
    return subprocess.check_output(["bash", "-c", program], text=True, cwd=folder).splitlines()


def test_options_become_directives():
    directives = [line for line in render(SCRIPT).splitlines() if line.startswith("#SBATCH")]
    assert directives == [
        '#SBATCH --job-name="say \\"hi\\""',
        "#SBATCH --exclusive",
        "#SBATCH --mail-type=END,FAIL",
    ]


def test_values_stay_text(tmp_path):
    assert words_of(SCRIPT, '"$run" "$HF_HOME" "${shardrun[0]}"', tmp_path) == [
        AWKWARD,
        "/scratch/$USER",
        SCRIPT.python,
    ]
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(("timed", "stops"), [(None, True), ("100 200", False), ("100 150", True)])
def test_slurms_warning_is_ignored_only_while_the_job_times_this_allocation(tmp_path, timed, stops):
    write_record(RunFolder(tmp_path), RequeueRecord(timed_allocation=timed))
    lines = render(replace(SCRIPT, run=str(tmp_path))).splitlines()
    kept = [line for line in lines if line.startswith(("run=", "job_times", "keeps_time", "TIMES", "trap"))]
    program = "\n".join(["squeue() { echo 100 200; }", *kept, "kill -USR1 $$", 'echo "$TIMES"'])
    assert subprocess.check_output(["bash", "-c", program], text=True) == "100 200 600\n"
    assert (tmp_path / "STOP").exists() == stops


def test_containers(tmp_path):
    mounts = "/home/me:/home/me,/my data:/my data"
    apptainer = words_of(replace(SCRIPT, container="/images/a.sif"), '"${shardrun[@]}"', tmp_path)
    assert apptainer[:9] == [
        "apptainer",
        "exec",
        "--nv",
        "--bind",
        mounts,
        "--pwd",
        "/home/me",
        "/images/a.sif",
        "python3",
    ]
    pyxis = words_of(replace(SCRIPT, container="registry.example#torch:1"), '"${srun[@]}"', tmp_path)
    assert {"--container-image=registry.example#torch:1", f"--container-mounts={mounts}"} < set(pyxis)


@pytest.mark.parametrize("container", [None, "/images/a.sif", "registry.example#torch:1"])
def test_shellcheck_is_content(container):
    text = render(replace(SCRIPT, container=container))
    done = subprocess.run([BIN / "shellcheck", "-"], input=text, text=True, capture_output=True)
    assert (done.returncode, done.stdout) == (0, "")


@pytest.mark.parametrize("options", [{"comment": "a\ntouch ran"}, {"comment\ntouch ran": "a"}, {"p": "gpu"}])
def test_an_option_cannot_leave_its_line(options):
    with pytest.raises(UserError):
        render(replace(SCRIPT, options=options))


@pytest.mark.parametrize("path", ["/runs/a\\b", "/runs/a\nb"])
def test_paths_that_slurm_cannot_log_to(path):
    with pytest.raises(UserError, match="Change `output`"):
        log_pattern(path)


@pytest.mark.parametrize(("option", "message"), [("--time", r"slurm\.time"), ("ntasks_per_node", "one task")])
def test_options_that_would_break_the_script(option, message):
    with pytest.raises(UserError, match=message):
        with_plain_options(job_with({"slurm.sbatch": {option: "2"}}))


@pytest.mark.parametrize(
    "line", ["export WANDB_API_KEY='0123abcd'", "login hf_" + "x" * 34, "echo made-up-value"]
)
def test_secrets_are_refused_and_not_repeated(line):
    with pytest.raises(UserError, match="would hold the secret") as refusal:
        refuse_secrets(line, {"MY_TOKEN": "made-up-value"})
    assert line.split()[1] not in str(refusal.value)


@pytest.mark.parametrize(
    "line",
    [
        "wandb login {}",
        "wandb login --relogin --host https://tracker.invalid '{}'",
        "export https_proxy=http://ada:{}@proxy.invalid:3128",
        "export HTTP_PROXY=ada:{}@192.0.2.1:3128",
        "pip config set global.index-url https://ada:{}@index.invalid/simple",
        "hf auth login --token {}",
        "export db_password={}",
        "export OPENAI_KEY={}",
        "docker login -u ada -p {} registry.invalid",
        "echo {} | apptainer registry login --password-stdin docker://registry.invalid",
        "curl -u ada:{} https://files.invalid",
        'curl -H "Authorization: Bearer {}" https://files.invalid',
        "aws configure set aws_secret_access_key {}",
        "echo 'machine tracker.invalid login user password {}' >> ~/.netrc",
        "#SBATCH --export=ALL,WANDB_API_KEY={}",
    ],
)
def test_a_secret_is_found_by_what_it_is_given_to(line):
    with pytest.raises(UserError, match="would hold the secret") as refusal:
        refuse_secrets(line.format("0123abcd"), {})
    assert "0123abcd" not in str(refusal.value)
    assert without_secrets(line.format("0123abcd"), {}) == line.format(HIDDEN)
    assert refuse_secrets(line.format("$FROM_THE_SHELL"), {}) is None


@pytest.mark.parametrize(
    "text",
    [
        'export HF_TOKEN=$(cat ~/.token) WANDB_API_KEY="$KEY" TOKENIZERS_PARALLELISM=false',
        "export GOOGLE_APPLICATION_CREDENTIALS=/etc/keys/lab.json HF_TOKEN_PATH=~/.token",
        "wandb login --verify\nmodule load cuda\nwandb login 2> /dev/null || true",
        "#SBATCH --signal=B:USR1@120\n#SBATCH --mail-user=ada@lab.invalid",
        "apptainer pull docker://registry.invalid/torch:25.01@sha256:0123abcd",
        "git clone git@code.invalid:lab/tools && pip install git+https://code.invalid/lab/tools@main",
        "spack load cuda@12.4 && export PAD_TOKEN=x HF_HUB_DISABLE_IMPLICIT_TOKEN=1",
    ],
)
def test_reading_a_secret_at_run_time_and_ordinary_lines_are_allowed(text):
    assert refuse_secrets(text, {"HF_TOKEN": "made-up-value"}) is None
