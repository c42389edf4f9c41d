import pytest
from conftest import ROOT, configured, flags, script_here, write
from hypothesis import given
from hypothesis import settings as examples
from hypothesis import strategies as st

from nanokimi import settings
from nanokimi.errors import UserError
from nanokimi.settings import checks
from nanokimi.settings.training import configure
from sample import SampleSettings
from train import Settings

DEFAULTS = configured()


def parse(*arguments, cls=Settings):
    if cls is not Settings:
        return settings.load(cls, *settings.split_arguments(map(str, arguments), cls))
    configs, given = settings.split_arguments(map(str, arguments), cls, *cls.groups)
    return checks.checked(configure(cls, configs, given))


@pytest.fixture
def config(tmp_path):
    return lambda source, name="config.py": write(tmp_path / name, source)


def test_flags_as_people_type_them():
    cfg = parse("--dropout=0", "--nesterov=false", "--learning_rate", "3e-4", "--max-iters=1e3",
                "--compile", "--out_dir=123", "--optimizer_args.betas=(0.9, 0.99)",
                "--optimizer_args.name=abc", "--optimizer_args.on=true")  # fmt: skip
    assert (cfg.dropout, cfg.nesterov, cfg.learning_rate, cfg.max_iters) == (0, False, 3e-4, 1000)
    assert (cfg.compile, cfg.out_dir) == (True, "123")
    assert cfg.optimizer_args == {"betas": (0.9, 0.99), "name": "abc", "on": True}
    assert parse("--prompt=a=b", cls=SampleSettings).prompt == "a=b"
    assert parse("--start", "", cls=SampleSettings).prompt == ""


def test_files_layer_in_order_and_flags_come_last(config):
    first = config("n_layer = 5\nmax_iters = 10\nseed = 1\noptimizer_args = {'a': 1}", "a.py")
    second = config("max_iters *= 2\nseed = 2\noptimizer_args = {'b': 2}", "b.py")
    third = config("optimizer_args['a'] += 2", "c.py")
    cfg = parse("--seed=3", "--quiet", first, second, third)  # a switch swallows no file
    assert (cfg.n_layer, cfg.max_iters, cfg.seed) == (5, 20, 3)
    assert cfg.optimizer_args == {"a": 3, "b": 2} and parse().optimizer_args == {}


def test_a_files_own_variables_work(config):
    source = (
        "\ufeffimport math\nfrom math import pi\n_note = 'é'\nepochs = 3\n"
        "kind = 'small'\nn_layer = {'small': 1}[kind]\n"
        "def twice(n):\n    unused = 1\n    return 2 * n\n"
        "max_iters = twice(epochs) + sum([1 for i in range(4)])\n"
    )
    assert parse(config(source)).max_iters == 10


def test_per_optimizer_values_yield_to_later_layers(config):
    tuned = config("learning_rate = 0.5\nper_optimizer = {'adamw': {'learning_rate': 0.25}}")
    later = config("optimizer = 'adamw'", "later.py")
    assert parse(tuned).learning_rate == 0.5
    assert parse(tuned, later).learning_rate == 0.25
    assert parse(tuned, "--optimizer=torch.optim.AdamW").learning_rate == 0.25
    assert parse(tuned, later, "--learning_rate=1").learning_rate == 1


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_a_file_is_read_however_it_was_saved(config, encoding):
    declaration = "# coding: cp1252\r\n" if encoding == "cp1252" else ""
    assert parse(config(f"{declaration}out_dir = 'café'\r\n".encode(encoding))).out_dir == "café"


def test_a_per_optimizer_key_takes_effect_or_gets_a_note(config, capsys):
    mine = config("def create(params, lr, weight_decay): ...", "mine.py")
    table = config("per_optimizer = {'adamv': {'seed': 1}, 'Mine.py': {'seed': 2}, 'sgd': {}}")
    assert parse(table, f"--optimizer={mine}").seed == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "'adamv'" in line and "no effect; did you mean adam" in line


@pytest.mark.parametrize(
    "source, words",
    [
        ("learning_rat = 1", "config.py.*did you mean learning_rate"),
        ("n_layers = max_iters", "did you mean n_layer"),
        ("min_lr = 1e-4", "nanoGPT.*min_lr_fraction"),
        ("overwrite = None", "overwrite must be true or false, not None"),
        ("n_layer = 2.5", "n_layer must be a whole number"),
        ("n_layer = ", "config.py failed: SyntaxError"),
        ("schedule = 'cos'", "one of wsd, linear, cosine"),
        ("per_optimizer = {'adamw': {'lr': 1}}", "no setting 'lr'"),
        ("n_embd = 100\nn_head = 3", "n_embd=100.*n_head=3.*n_embd=96 would"),
        ("head_dim = 8\nrope_dim = 8", "head_dim=8 and rope_dim=8"),
        ("n_experts = 2\nexperts_per_token = 3", "experts_per_token=3.*n_experts=2"),
    ],
)
def test_mistakes_are_named(config, source, words):
    with pytest.raises(UserError, match=words):
        parse(config(source))


@examples(derandomize=True, database=None, deadline=None, max_examples=150)
@given(
    st.dictionaries(
        st.sampled_from(list(DEFAULTS.values)) | st.text(max_size=8),
        st.text(max_size=8) | st.integers(-2, 9) | st.floats(),
        max_size=2,
    )
)
def test_any_flag_is_taken_at_its_type_or_refused_cleanly(values):
    try:
        cfg = checks.with_widths(parse(*flags(**values)))
    except UserError as error:
        assert str(error)
    else:
        assert all(type(cfg.values[name]) is type(x) for name, x in DEFAULTS.values.items())


def test_help_gives_every_setting_its_default_and_a_meaning(capsys):
    with pytest.raises(SystemExit):
        script_here("train.py", "--help")
    shown = "".join(capsys.readouterr().out.split())
    for name, (_, default, meaning) in DEFAULTS.schema.items():
        assert meaning and f"--{name}={default}{meaning}".replace(" ", "") in shown


@pytest.mark.parametrize("path", sorted((ROOT / "config").glob("*.py")), ids=lambda p: p.name)
def test_shipped_configs_load_from_any_folder(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert checks.with_widths(parse(f"config/{path.name}")).out_dir == ""


def test_a_script_fails_with_one_line():
    with pytest.raises(SystemExit) as stopped:
        script_here("train.py", "--batchsize=4")
    assert stopped.value.code == "error: there is no setting 'batchsize'; did you mean batch_size?"
