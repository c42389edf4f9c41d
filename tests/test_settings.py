import pytest
from conftest import ROOT, configured, flags, script_here
from hypothesis import given
from hypothesis import settings as examples
from hypothesis import strategies as st

from nanokimi import settings
from nanokimi.errors import UserError
from nanokimi.settings import checks
from nanokimi.settings.schema import describe, schema_of
from nanokimi.settings.training import configure
from sample import SampleSettings
from train import Settings

seeded = examples(derandomize=True, database=None, deadline=None, max_examples=150)
NAMES = list(configured().values)


def parse(*arguments, cls=Settings):
    if cls is not Settings:
        return settings.load(cls, *settings.split_arguments(map(str, arguments), cls))
    configs, given = settings.split_arguments(map(str, arguments), cls, *cls.groups)
    return checks.checked(configure(cls, configs, given))


@pytest.fixture
def config(tmp_path):
    def write(source, name="config.py"):
        (tmp_path / name).write_text(source, encoding="utf-8")
        return tmp_path / name

    return write


def test_flags_as_people_type_them():
    cfg = parse("--dropout=0", "--nesterov=false", "--learning_rate", "3e-4", "--max-iters=1e3",
                "--compile", "--out_dir=123", "--optimizer_args.betas=(0.9, 0.99)",
                "--optimizer_args.name=abc", "--optimizer_args.on=true")  # fmt: skip
    assert (cfg.dropout, cfg.nesterov, cfg.learning_rate, cfg.max_iters) == (0, False, 3e-4, 1000)
    assert (cfg.compile, cfg.out_dir) == (True, "123")
    assert cfg.optimizer_args == {"betas": (0.9, 0.99), "name": "abc", "on": True}
    assert parse("--prompt=a=b", cls=SampleSettings).prompt == "a=b"
    assert parse("--start", "", cls=SampleSettings).prompt == ""


def test_a_switch_does_not_swallow_a_config_file(config):
    cfg = parse("--compile", config("n_layer = 7"))
    assert (cfg.compile, cfg.n_layer) == (True, 7)
    first, second = config("seed = 1", "a.py"), config("seed = 2", "b.py")
    assert parse("--quiet", first, second).seed == 2
    assert parse("--model=k3", "--nope", first, second, "--dataset", "c.py").dataset == "c.py"


def test_a_config_file_runs_once(config, capsys):
    assert parse(config("print('ran')\nsize = 2\nmax_iters *= 2")).max_iters == 440
    assert capsys.readouterr().out == "ran\n"


def test_files_layer_in_order_and_flags_come_last(config):
    first = config("n_layer = 5\nmax_iters = 10\nseed = 1\noptimizer_args = {'a': 1}", "a.py")
    second = config("max_iters *= 2\nseed = 2\noptimizer_args = {'b': 2}", "b.py")
    cfg = parse("--seed=3", first, second)
    assert (cfg.n_layer, cfg.max_iters, cfg.seed) == (5, 20, 3)
    assert cfg.optimizer_args == {"a": 1, "b": 2}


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
    assert parse(tuned, "--optimizer=adamw").learning_rate == parse(tuned, later).learning_rate
    assert parse(tuned, later).learning_rate == 0.25
    assert parse(tuned, "--optimizer=torch.optim.AdamW").learning_rate == 0.25
    assert parse(tuned, later, "--learning_rate=1").learning_rate == 1


def test_a_dict_that_a_file_edits_in_place_takes_effect(config):
    first = config("optimizer_args['a'] = {'b': 1}", "first.py")
    second = config("optimizer_args['a']['b'] += 1\noptimizer_args.update(c=3)", "second.py")
    assert parse(first, second).optimizer_args == {"a": {"b": 2}, "c": 3}
    assert parse().optimizer_args == {}


@pytest.mark.parametrize("encoding", ["utf-16", "utf-8-sig", "cp1252"])
def test_a_file_is_read_however_it_was_saved(tmp_path, encoding):
    declaration = "# coding: cp1252\r\n" if encoding == "cp1252" else ""
    (tmp_path / "c.py").write_bytes(f"{declaration}out_dir = 'café'\r\n".encode(encoding))
    assert parse(tmp_path / "c.py").out_dir == "café"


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
        ("optimizer_args = ''", "optimizer_args must be a dict"),
        ("overwrite = None", "overwrite must be true or false, not None"),
        ("optimizer = 7", "optimizer must be text"),
        ("n_layer = 2.5", "n_layer must be a whole number"),
        ("n_layer = ", "config.py failed: SyntaxError"),
        ("n_layer = 1 / 0", "ZeroDivisionError"),
        ("schedule = 'cos'", "one of wsd, linear, cosine"),
        ("per_optimizer = {'adamw': {'lr': 1}}", "no setting 'lr'"),
        ("n_embd = 100\nn_head = 3", "n_embd=100.*n_head=3.*n_embd=96 would"),
        ("n_head = 0", "n_head"),
        ("head_dim = 8\nrope_dim = 8", "head_dim=8 and rope_dim=8"),
        ("n_experts = 2\nexperts_per_token = 3", "experts_per_token=3.*n_experts=2"),
    ],
)
def test_mistakes_are_named(config, source, words):
    with pytest.raises(UserError, match=words):
        parse(config(source))


@seeded
@given(
    st.fixed_dictionaries(
        dict(
            seed=st.integers(0, 2**63 - 1),
            learning_rate=st.floats(0, 1e9),
            compile=st.booleans(),
            out_dir=st.text(),
        )
    )
)
def test_values_survive_the_command_line(values):
    assert parse(*flags(**values)).values == configured().values | values


@seeded
@given(
    st.dictionaries(
        st.sampled_from(NAMES) | st.text(max_size=8),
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
        assert all(type(getattr(cfg, n)) is type(getattr(configured(), n)) for n in NAMES)


@pytest.mark.parametrize("cls", [Settings, SampleSettings])
def test_help_gives_every_setting_a_default_and_a_meaning(cls):
    schema = configured().schema if cls is Settings else schema_of(cls)
    text = describe(schema)
    assert max(map(len, text.splitlines())) <= 80
    entries = f"\n{text}".split("\n  --")[1:]
    for entry, (name, (_, default, _)) in zip(entries, schema.items(), strict=True):
        flag, meaning = entry.split(maxsplit=1)
        assert flag == f"{name}={default}" and not meaning.startswith("[")


@pytest.mark.parametrize("path", sorted((ROOT / "config").glob("*.py")), ids=lambda p: p.name)
def test_shipped_configs_load_from_any_folder(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert checks.with_widths(parse(f"config/{path.name}")).out_dir == ""


def test_a_script_fails_with_one_line():
    with pytest.raises(SystemExit) as stopped:
        script_here("train.py", "--batchsize=4")
    assert stopped.value.code == "error: there is no setting 'batchsize'; did you mean batch_size?"
