"""Every snippet in the manual runs. test_metrics.py has those in PromQL."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import textwrap

import pytest
import tomllib

import manual
import ringfeed
from harness import Daemon, command
from manual import ROOT, snippets
from servers import Moto, with_variables
from users import needs_root

pytestmark = pytest.mark.timeout(120, func_only=True)


@pytest.fixture(scope="module")
def folder(tmp_path_factory, examples):
    root = tmp_path_factory.mktemp("manual")
    manual.write_data(root)
    (root / "countdowns").symlink_to(examples["countdowns"])
    return root


@pytest.fixture(scope="module")
def daemon(folder):
    moto = Moto()
    for path in (folder / "bucket/train").iterdir():
        moto.put(f"train/{path.name}", path.read_bytes())
    wrapper = with_variables(AWS_ENDPOINT_URL=moto.endpoint)
    with Daemon("--workers", 2, "--config", folder / "job.toml", wrapper=wrapper) as daemon:
        yield daemon
    moto.server.stop()


@pytest.fixture
def _in_folder(folder, daemon, monkeypatch):
    monkeypatch.chdir(folder)
    monkeypatch.setenv("RINGFEED_SOCKET", str(daemon.socket))


def test_no_snippet_is_in_a_language_that_no_test_runs():
    known = snippets("toml|python|rust|sh|console|promql|text")
    assert sum(page.read_text().count("```") for page in manual.PAGES) == 2 * len(known)


def streams(page, text):
    """A snippet's streams, each with what it leaves out. Several sources are alternatives."""
    if all(line.startswith("source =") for line in text.splitlines()):
        found = [tomllib.loads(line) for line in text.splitlines()]
    else:
        table = tomllib.loads(text)
        found = table.get("streams", {"": table}).values()
    source = {"kind": "image_folder", "path": "photos"}
    if "decode_audio" in text:
        source = {"kind": "audio_folder", "path": "commands"}
    if page == "batching.md":
        source = {"kind": "jsonl", "path": "train.jsonl"}
    return [{"source": source, "batch": {"size": 2}} | stream for stream in found]


@pytest.mark.usefixtures("_in_folder")
@pytest.mark.parametrize(
    ("page", "text"),
    [it for it in snippets("toml") if "[daemon]" not in it[1]],
    ids=lambda it: it if it.endswith(".md") else "",
)
def test_a_spec_gives_batches(page, text):
    for spec in streams(page, text):
        with ringfeed.Loader(spec) as loader:
            assert next(iter(loader)).count > 0


def test_a_config_starts_a_daemon(serve, tmp_path):
    configs = [text for _, text in snippets("toml") if "[daemon]" in text]
    assert configs
    for text in configs:
        # The names and folders of an example node become some that every machine has.
        text = text.replace('"ana"', '"nobody"').replace('"ml"', '"root"')
        (tmp_path / "daemon.toml").write_text(text.replace('"/data"', f'"{tmp_path}"'))
        assert serve("--config", tmp_path / "daemon.toml").status()["state"] == "running"


# What a page's snippets take for granted, and what shows that they have worked.
COMMON = """
import numpy as np, torch, ringfeed
spec = {"source": {"kind": "npy", "fields": {"x": "y.npy"}}, "batch": {"size": 2}}
dataset = torch.utils.data.TensorDataset(torch.ones(3000, 2), torch.arange(3000))
"""
AROUND = {
    "README.md": ("", "assert images.shape[1:] == (224, 224, 3) and len(list(loader)) == 47"),
    "devices.md": ("batch = next(iter(ringfeed.Loader(spec)))", "assert batch['x'].shape == (2,)"),
    "loaders.md": ("", "assert len(list(loader)) == 2"),
    "ops.md": ("", "assert next(iter(loader))['tokens'].shape == (8, 2048)"),
    "resuming.md": ("loader, checkpoint, epochs = ringfeed.Loader(spec), {}, 2", "assert epoch"),
    "sources.md": (
        "import os, tempfile; os.chdir(tempfile.mkdtemp(dir='.')); samples = [[1, 2], [3]]",
        "source = {'kind': 'ragged', 'values': 'tokens.npy', 'offsets': 'offsets.npy'}\n"
        "[batch] = ringfeed.Loader(spec | {'source': source})\n"
        "assert batch['tokens'].tolist() == [[1, 2], [3, 0]]",
    ),
    "torch.md": (
        "",
        """
class Filled(torch.utils.data.Dataset):
    images, labels, get_into = np.ones((4, 2)), np.arange(4), get_into
    __len__, __getitem__ = lambda _: 4, lambda _, at: (np.zeros(2), 0)
[(images, labels)] = ringfeed.DataLoader(Filled(), 4, num_workers=1)
assert len(list(loader)) == 47 and labels.tolist() == [0, 1, 2, 3]
""",
    ),
    "trainers.md": (
        """
import accelerate, types
accelerator, model = accelerate.Accelerator(cpu=True), torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters())
""",
        """
assert (len(list(rest)), len(list(loader))) == (7, 4)
trainer = types.SimpleNamespace(world_size=2)
module = types.SimpleNamespace(global_rank=1, trainer=trainer, dataset=dataset)
assert len(train_dataloader(module)) == 24
class Model(torch.nn.Linear):
    def forward(self, x):
        return {"loss": super().forward(x).sum()}
rows = [{"x": torch.ones(2)}] * 16
arguments = transformers.TrainingArguments("runs", use_cpu=True, dataloader_num_workers=1)
trainer = RingfeedTrainer(Model(2, 1), arguments, train_dataset=rows, eval_dataset=rows)
assert trainer.train().global_step == 6 and trainer.evaluate()["epoch"] == 3
""",
    ),
}


@pytest.mark.usefixtures("_in_folder")
@pytest.mark.parametrize("page", sorted({page for page, _ in snippets("python")}))
def test_a_page_s_python_runs(page):
    import torch

    code = "\n".join(text for name, text in snippets("python") if name == page)
    if not torch.cuda.is_available():
        code = code.replace('"cuda"', '"cpu"')
    before, after = AROUND[page]
    words = [sys.executable, "-c", "\n".join([COMMON, before, code, after])]
    done = subprocess.run(words, env=os.environ | {"HF_HUB_OFFLINE": "1"}, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()


@pytest.mark.usefixtures("_in_folder")
def test_the_rust_is_that_of_programs_that_run(examples):
    """test_a_spec_gives_batches runs the first."""
    programs = [ROOT / "tests/support" / name for name in ["countdowns.rs", "snippets.rs"]]
    text = "".join(program.read_text() for program in programs)
    for page, snippet in snippets("rust"):
        assert snippet in text or textwrap.indent(snippet, "    ") in text, page
    shutil.copytree("pets", "rust/pets")
    with open("rust/job.toml", "w") as job:
        job.write(re.sub(r".*normalize.*", "", manual.JOB).replace("size = 4", "size = 2"))
    assert subprocess.check_output([examples["snippets"]], cwd="rust") == b"epoch 1, step 1\n"


@pytest.mark.parametrize(
    "text", [text for _, text in snippets("console")], ids=lambda it: it[11:15]
)
def test_a_command_prints_what_the_manual_shows(folder, tmp_path, text):
    typed, *shown = text.splitlines()
    shutil.copytree(folder / "pets", tmp_path / "pets")
    shutil.copy(folder / "job.toml", tmp_path)
    if "fault" in text:
        os.truncate(tmp_path / "pets/dog/010.jpg", 900)
    done = command(*shlex.split(typed)[2:], cwd=tmp_path)

    def form(lines):
        """Without what depends on the data or the machine."""
        return re.sub(r"/\S+|\(\w+\)|crc32 \w+|-?[\d.]+( \w?i?B)?", "#", lines)

    printed = form(done.stdout + done.stderr).splitlines()
    assert [line for line in map(form, shown) if line not in printed] in ([], ["#"])


# These build, install or change the system, so other commands of the project cover them.
COVERED = ("tests/run", "pip install", "cargo bench", "systemctl", "loginctl", "usermod", "sudo")


@pytest.mark.parametrize(
    "text",
    [pytest.param(it, marks=[needs_root] * ("sysusers" in it)) for _, it in snippets("sh")],
    ids=lambda it: it.split()[0],
)
def test_shell_commands_succeed(folder, tmp_path, text):
    """With the system's folders and the user's under a temporary one."""
    if "sysusers" in text and not shutil.which("systemd-sysusers"):
        pytest.skip("needs the package systemd")
    (tmp_path / "etc/systemd/system").mkdir(parents=True)
    (tmp_path / "Pictures").symlink_to(folder / "photos")
    text = text.replace(" /etc/", f" {tmp_path}/etc/").replace("cargo run --release --", "ringfeed")
    text = text.replace("systemd-sysusers", f"systemd-sysusers --root {tmp_path}")
    script = "\n".join(line for line in text.splitlines() if not line.startswith(COVERED))
    environment = os.environ | {"HOME": str(tmp_path)}
    done = subprocess.run(["bash", "-euc", script], cwd=ROOT, env=environment, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
