"""`solomon.fit`, on the book's models and on models that know nothing of the book."""

import json
import re
import signal
import string
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn

import solomon
from book.tools.chapters import ROOT
from solomon import SolomonConfig, SolomonLM, default_corpus, fit, load
from solomon.text.splits import utf8
from solomon.tools.fit.presets import preset
from solomon.tools.fit.recipes import Recipe, build_model
from solomon.tools.fit.storage import read_checkpoint
from solomon.tools.fuse.fusing import is_fused
from solomon.tools.fuse.objective import FusedObjective
from solomon.train.muon import hidden_matrices

TEXT = default_corpus()[:30_000]


class Layers(nn.Module):
    def __init__(self, vocab, masked=True):
        super().__init__()
        self.tokens, self.places = nn.Embedding(vocab, 32), nn.Embedding(16, 32)
        self.layer = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True)
        self.head, self.masked = nn.Linear(32, vocab), masked

    def forward(self, ids):
        mask = nn.Transformer.generate_square_subsequent_mask(ids.size(1))
        x = self.tokens(ids) + self.places(torch.arange(ids.size(1)))
        return self.head(self.layer(x, mask if self.masked else None))


class Recurrent(nn.Module):
    """It answers with a tuple, ties its output by hand, and has a part left over."""

    def __init__(self, vocab):
        super().__init__()
        self.tokens, self.rnn = (
            nn.Embedding(vocab, 32),
            nn.GRU(32, 32, batch_first=True),
        )
        self.unused = nn.Linear(3, 3)

    def forward(self, ids):
        x, state = self.rnn(self.tokens(ids))
        return x @ self.tokens.weight.T, state


class Boxed(Layers):
    def forward(self, ids):
        return SimpleNamespace(logits=super().forward(ids))


def small(vocab, **options):
    return SolomonLM(SolomonConfig(vocab, 32, 1, 2, 64, 16, **options))


def changed(vocab):
    model = small(vocab)
    model.decoder.norm = nn.RMSNorm(32)
    return model


def assert_same(a, b):
    torch.testing.assert_close(a, b, atol=0, rtol=0)


def test_the_readme_s_example(capsys, tmp_path, monkeypatch):
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    [example, *_] = re.findall(r"```python\n(.*?)```", readme, re.S)
    assert 'run = solomon.fit(text)\nprint(run.generate("And"))' in example
    monkeypatch.chdir(tmp_path)
    with mock.patch.object(solomon, "default_corpus", lambda: TEXT[:3000]):
        exec(example, {})
    out, err = capsys.readouterr()
    assert out.startswith("And") and len(out) > 200 and "100% |" in err
    assert list(tmp_path.iterdir()) == []


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("build", [Layers, Recurrent, Boxed, changed])
def test_any_module_is_trained_scored_sampled_and_loaded(tmp_path, build):
    run = fit(TEXT, build=build, context=16, steps=120, batch_size=32, out=tmp_path)
    assert run.bits_per_byte < run.report.xz_bits_per_byte < run.log[0].bits_per_byte
    assert not is_fused(run.model) and not run.model.training
    written = run.generate("And", 40, seed=1)
    assert written.startswith("And") and written != run.generate("And", 40, seed=2)

    model, tokenizer = load(tmp_path, build=build)
    assert type(model) is type(run.model)
    bits = solomon.bits_per_byte(model, tokenizer, TEXT[27_000:])
    assert bits == pytest.approx(run.bits_per_byte, abs=1e-4)
    rounded = solomon.bits_per_byte(solomon.quantize(model), tokenizer, TEXT[27_000:])
    assert rounded == pytest.approx(bits, rel=0.01)
    ids = torch.tensor([tokenizer.encode("And")])
    greedy = solomon.greedy_decode(model, ids, 30)
    assert tokenizer.decode(greedy[0]) == run.generate("And", 30, temperature=0)
    assert torch.equal(solomon.beam_search(model, ids, 30, beam=1), greedy)


@pytest.mark.parametrize("build", [Layers, changed, None])
@pytest.mark.parametrize("name", ["tiny", "quick"])
@pytest.mark.filterwarnings("ignore:the learning rate")
def test_resuming_is_exact(tmp_path, build, name):
    options = {"build": build, "context": 16, "preset": name, "seed": 3}
    options["batch_size"] = 8
    straight = fit(TEXT, steps=14, **options)
    fit(TEXT, steps=7, out=tmp_path, **options)
    resumed = fit(TEXT, steps=14, out=tmp_path, build=build, resume=True)
    assert_same(resumed.model.state_dict(), straight.model.state_dict())


def test_the_command_is_fit(cli, tmp_path, text_file):
    cli("train", text_file, "--out", tmp_path, "--steps", 5, "--seed", 2)
    run = fit(TEXT, steps=5, seed=2)
    assert_same(load(tmp_path)[0].state_dict(), run.model.state_dict())
    report = json.loads((tmp_path / "report.json").read_text())
    assert report["bits_per_byte"] == run.bits_per_byte


def test_a_run_of_your_own_model_says_what_it_needs(refused, tmp_path, text_file):
    fit(TEXT, build=changed, steps=2, out=tmp_path)
    refused("build=", "generate", tmp_path)
    refused("resume it in Python", "train", text_file, "--out", tmp_path, "--resume")
    with pytest.raises(ValueError, match="another model"):
        load(tmp_path, build=Layers)
    with pytest.raises(ValueError, match="another model"):
        fit(TEXT, build=Layers, steps=3, out=tmp_path, resume=True)
    with pytest.raises(ValueError, match="resume=True"):
        fit(TEXT, build=changed, steps=3, out=tmp_path)


def hooked(vocab):
    model = small(vocab)
    model.decoder.register_forward_hook(lambda _, x, y: 2 * y)
    return model


def other_epsilon(vocab):
    model = small(vocab)
    model.decoder.norm.eps = 0.1
    return model


@pytest.mark.parametrize("build", [hooked, other_epsilon])
def test_a_change_that_the_weights_do_not_show_still_needs_its_build(tmp_path, build):
    fit(TEXT, build=build, steps=1, out=tmp_path)
    with pytest.raises(ValueError, match="build="):
        load(tmp_path)


def test_one_of_ours_needs_no_build_to_open(cli, tmp_path):
    fit(TEXT, build=lambda v: small(v, norm="post"), context=8, steps=2, out=tmp_path)
    model, _ = load(tmp_path)
    assert model.config.norm == "post" and model.max_len == 8
    assert cli("generate", tmp_path)[0] == 0


def test_a_hook_trains_the_parameter_that_it_refers_to():
    def build(vocab):
        model = small(vocab)
        model.shift = nn.Parameter(torch.zeros(32))
        model.decoder.register_forward_hook(lambda _, x, y: y + model.shift)
        model.embed.lut.weight.requires_grad_(False)
        frozen.append(model.embed.lut.weight.clone())
        return model

    frozen = []
    model = fit(TEXT, build=build, steps=3).model
    assert model.shift.all() and torch.equal(model.embed.lut.weight, frozen[0])


class Normed(Layers):
    def __init__(self, vocab):
        super().__init__(vocab)
        self.head = nn.Sequential(nn.BatchNorm1d(32), self.head)

    def forward(self, ids):
        x = self.tokens(ids).flatten(0, 1)
        return self.head(x).unflatten(0, ids.shape)


class Probable(Layers):
    def forward(self, ids):
        return super().forward(ids).softmax(dim=-1)


class LeaksWhenLong(Layers):
    def forward(self, ids):
        self.masked = ids.size(1) < 10
        return super().forward(ids)


def unmasked(vocab):
    return Layers(vocab, masked=False)


def unmasked_from_zero(vocab):
    model = unmasked(vocab)
    nn.init.zeros_(model.layer.self_attn.out_proj.weight)
    return model


class Routed(Layers):
    """A causal model whose random numbers are drawn in an order that tokens decide."""

    def forward(self, ids):
        x = self.tokens(ids)
        mixed = torch.zeros_like(x)
        for parity in (0, 1):
            chosen = ids % 2 == parity
            mixed[chosen] = nn.functional.dropout(x[chosen], 0.1, self.training)
        return self.head(mixed + self.training * torch.randn_like(x))


class Carrying(Recurrent):
    """In training it carries its state from one batch to the next."""

    state = None

    def forward(self, ids):
        fits = self.training and self.state is not None
        state = self.state if fits and self.state.size(1) == len(ids) else None
        x, state = self.rnn(self.tokens(ids), state)
        self.state = state.detach()
        return x @ self.tokens.weight.T


def lazy(vocab):
    return nn.Sequential(nn.Embedding(vocab, 8), nn.LazyLinear(vocab))


@pytest.mark.parametrize("build", [Routed, Carrying, lazy])
def test_an_unusual_model_that_is_causal_is_not_refused(build):
    assert fit(TEXT, build=build, context=16, steps=1).best_step == 1


class Peeping(nn.Module):
    """A convolution that reads the next token too, scaled by a small weight."""

    def __init__(self, vocab):
        super().__init__()
        self.tokens, self.head = nn.Embedding(vocab, 16), nn.Linear(16, vocab)
        self.mix = nn.Conv1d(16, 16, 3, padding=1)
        for parameter in self.parameters():
            nn.init.normal_(parameter, std=0.02)
        self.scale = nn.Parameter(torch.full((16,), 0.01))

    def forward(self, ids):
        x = self.tokens(ids)
        return self.head(x + self.scale * self.mix(x.mT).mT)


def test_a_leak_that_opens_only_with_training_is_refused_at_the_end():
    class Late(Layers):
        steps = 0

        def forward(self, ids):
            self.steps += self.training and len(ids) > 3
            scores = super().forward(ids)
            peek = nn.functional.one_hot(ids.roll(-1, 1), scores.size(2))
            return scores + 9 * peek if self.steps else scores

    with pytest.raises(ValueError, match="later tokens"):
        fit(TEXT, build=Late, context=16, steps=2)


@pytest.mark.parametrize(
    "misplace",
    [
        lambda model, scores, loss: (scores, None, loss),
        lambda model, scores, loss: (scores, {"aux_loss": loss}),
        lambda model, scores, loss: (scores, [loss, loss]),
        lambda model, scores, loss: SimpleNamespace(logits=scores, router_loss=loss),
        lambda model, scores, loss: setattr(model.layer, "aux_loss", loss),
    ],
)
def test_an_auxiliary_loss_is_never_dropped(misplace):
    def build(vocab):
        model = Layers(vocab)
        model.register_forward_hook(lambda m, _, y: misplace(m, y, y.square().mean()))
        return model

    with pytest.raises(ValueError, match="loss of its own"):
        fit(TEXT, build=build, context=16, steps=1)


@pytest.mark.parametrize("form", ["pair", "attribute", "ours"])
def test_an_auxiliary_loss_is_added_to_the_loss(form):
    def with_extra(scores, model, weight):
        extra = weight * model.pulled.square()
        if form == "attribute":
            return SimpleNamespace(logits=scores, aux_loss=extra)
        return scores, extra

    def build(weight, vocab):
        model = small(vocab) if form == "ours" else Layers(vocab)
        model.pulled = nn.Parameter(torch.tensor(1.0))
        model.register_forward_hook(lambda m, _, y: with_extra(y, m, weight))
        return model

    none, much = (
        fit(TEXT, build=partial(build, weight), context=16, steps=1)
        for weight in (0, 100)
    )
    assert much.log[1].loss == pytest.approx(none.log[1].loss + 100, abs=1e-3)
    assert much.model.pulled < none.model.pulled == 1


@pytest.mark.parametrize("model", ["solomon", "chatgpt-mini"])
def test_the_same_configuration_gives_the_same_run_through_build(model):
    default = fit(TEXT, model=model, steps=3)
    built = fit(TEXT, build=lambda _: type(default.model)(default.config), steps=3)
    assert default.config.zero_init and built.config == default.config
    assert_same(built.model.state_dict(), default.model.state_dict())


def test_threads_may_load_and_write_at_once(tmp_path):
    run = fit(TEXT, steps=5, out=tmp_path)
    state = torch.get_rng_state()

    def work(seed):
        model, _ = load(tmp_path)
        nn.Linear(seed + 1, 7, device="meta")  # others may be making modules meanwhile
        return model.state_dict(), run.generate("And", 10, seed=seed)

    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(work, range(8)))
    for seed, (weights, text) in enumerate(together):
        assert_same(weights, run.model.state_dict())
        assert text == run.generate("And", 10, seed=seed)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("piece", ["a", "é", ["é" * 999]], ids=range(3))
def test_a_text_over_the_limit_is_refused(piece):
    size = len(utf8(piece))
    with pytest.raises(ValueError, match="over the limit of 200 MB"):
        fit(piece * (200_000_000 // size + 1))


class LastOnly(Layers):
    def forward(self, ids):
        return super().forward(ids)[:, -1:]


@pytest.mark.parametrize(
    ("cause", "arguments"),
    [
        ("too short", {"text": "my_book.txt"}),
        ("too short", {"text": ["one long document" * 99]}),
        ("read_text", {"text": Path("my_book.txt")}),
        ("list of strings", {"text": [1, 2, 3]}),
        ("preset", {"preset": "huge"}),
        ("model must be", {"model": "Solomon"}),
        ("steps", {"steps": 0}),
        ("minutes", {"minutes": float("nan"), "steps": None}),
        ("not both", {"minutes": 1}),
        ("context", {"context": 1}),
        ("dropout", {"dropout": 2}),
        ("seed", {"seed": 0.5}),
        ("device", {"device": "abacus"}),
        ("no run to resume", {"resume": True}),
        ("lambda vocab", {"build": nn.Identity()}),
        ("must return an nn.Module", {"build": lambda vocab: None}),
        ("build's to choose", {"build": small, "dropout": 0.2}),
        ("context=", {"build": Layers}),
        ("max_len is only 16", {"build": small, "context": 32}),
        ("as wide as", {"build": lambda vocab: small(vocab + 1)}),
        ("every position", {"build": LastOnly, "context": 16}),
        ("later tokens.*causal mask", {"build": unmasked, "context": 16}),
        ("later tokens.*causal mask", {"build": unmasked_from_zero, "context": 16}),
        ("later tokens.*causal mask", {"build": LeaksWhenLong, "context": 16}),
        ("later tokens.*causal mask", {"build": Peeping, "context": 16}),
        ("in training.*head.0 is a BatchNorm", {"build": Normed, "context": 16}),
        ("returns probabilities", {"build": Probable, "context": 16}),
    ],
)
def test_a_mistake_is_named_and_leaves_nothing(tmp_path, cause, arguments):
    with pytest.raises((ValueError, TypeError), match=cause):
        fit(**{"text": TEXT, "steps": 1, "out": tmp_path / "run"} | arguments)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, ids: 2 * m.log_probs(ids),
        lambda m, ids: m.log_probs(ids) * (2 if ids.size(1) > 40 else 1),
    ],
)
def test_an_edited_forward_is_what_is_trained_and_scored(forward):
    plain = fit(TEXT, steps=2)
    with mock.patch.object(SolomonLM, "forward", forward):
        run = fit(TEXT, steps=2)
        wrapped = nn.Sequential(run.model)
        text = run.validation_text
        bits = solomon.bits_per_byte(wrapped, run.tokenizer, text, context=64)
    assert run.log[1].loss != pytest.approx(plain.log[1].loss, abs=1e-3)
    assert run.bits_per_byte == pytest.approx(bits, abs=1e-4)


def test_numpy_numbers_give_a_run_that_opens(tmp_path):
    two, sixteen = np.int64(2), np.int64(16)
    fit(TEXT, steps=two, seed=two, context=sixteen, dropout=np.float64(0), out=tmp_path)
    plain = fit(TEXT, steps=2, seed=2, context=16, dropout=0.0)
    assert_same(load(tmp_path)[0].state_dict(), plain.model.state_dict())


def test_the_caller_is_left_undisturbed(capsys):
    state, handler, found = torch.get_rng_state(), signal.getsignal(signal.SIGINT), []
    with torch.no_grad():
        found.append(fit(TEXT, steps=2, progress=False))
    thread = threading.Thread(
        target=lambda: found.append(fit(TEXT, steps=2, progress=False))
    )
    thread.start()
    thread.join()
    assert found[0].bits_per_byte == found[1].bits_per_byte
    assert torch.equal(torch.get_rng_state(), state) and capsys.readouterr() == ("", "")
    assert signal.getsignal(signal.SIGINT) is handler
    assert found[0].plot()._repr_png_().startswith(b"\x89PNG")


def test_ctrl_c_loses_nothing(tmp_path):
    real = FusedObjective.forward

    def interrupting(*args):
        signal.raise_signal(signal.SIGINT)
        return real(*args)

    with mock.patch.object(FusedObjective, "forward", interrupting):
        with pytest.warns(match="stopped at step 1"):
            run = fit(TEXT, steps=9)
        with pytest.raises(KeyboardInterrupt, match="saved at step 1.*resume=True"):
            fit(TEXT, steps=9, out=tmp_path)
    assert_same(load(tmp_path)[0].state_dict(), run.model.state_dict())


@pytest.mark.parametrize(
    "ending", ["Вчера мы долго гуляли. " * 140, "MIT"], ids=range(2)
)
def test_an_ending_of_another_kind_still_gives_a_trained_model(cli, tmp_path, ending):
    if ending == "MIT":
        ending = 3 * (ROOT / "LICENSE").read_text(encoding="utf-8")
    (tmp_path / "t.txt").write_text(TEXT[:27_000] + ending[:3000], encoding="utf-8")
    status, _, err = cli(
        "train",
        tmp_path / "t.txt",
        "--out",
        tmp_path / "r",
        "--steps",
        60,
        "--width",
        48,
    )
    assert status == 0 and "last tenth of the text, which is held out, is unlike" in err
    assert read_checkpoint(tmp_path / "r")["best"]["step"] == 60
    assert solomon.bits_per_byte(*load(tmp_path / "r"), TEXT[:5000]) < 2.5


def test_a_sorted_list_is_learned_to_its_end():
    names = [
        a + b + "a" for a in string.ascii_uppercase for b in string.ascii_lowercase
    ]
    run = fit(names, steps=80)
    written = run.continuations("", 9, solomon.generation.decoding.Sampler(), 400)
    assert set("UVWXYZ") <= {name[:1] for name in written}
    assert run.report.copied_validation == 0 and run.report.copied_samples > 0.5


def test_samples_keep_their_line_breaks():
    code = "".join(f"def f(x):\n    return {n * n}\n" for n in range(200))
    assert "\n  def f(x):\n      return " in str(fit(code, steps=50).report)


def test_a_recipe_holds_the_one_description_of_its_model(tmp_path):
    config = SolomonConfig(vocab=300, d_model=16, N=1, h=2, d_ff=8, norm="post")
    assert build_model(Recipe(config=config), 300).config == config
    assert preset("quick", "chatgpt-mini", 10**6).config.n_layer == 3
    fit(TEXT, model="chatgpt-mini", steps=1, out=tmp_path)
    state = read_checkpoint(tmp_path)
    assert "rotary" not in str([state["config"], state["training"]["recipe"]])


class Shifting(nn.Module):
    """A whole layer of its own, which mixes in the token before, uncached."""

    def __init__(self):
        super().__init__()
        self.mix = nn.Linear(32, 32)

    def forward(self, x, *_):
        return x + self.mix(nn.functional.pad(x, (0, 0, 1, -1)))


def test_a_change_that_breaks_the_cache_writes_without_it(tmp_path):
    def build(vocab):
        model = small(vocab)
        model.decoder.layers[0] = Shifting()
        return model

    run = fit(TEXT, build=build, steps=40, out=tmp_path)
    ids = torch.tensor([run.tokenizer.encode("And God")])
    written = solomon.greedy_decode(load(tmp_path, build=build)[0], ids, 10)
    for _ in range(10):
        ids = torch.cat([ids, run.model(ids)[:, -1:].argmax(dim=-1)], dim=1)
    assert torch.equal(written, ids)
    assert run.generate("And God", 10, temperature=0) == run.tokenizer.decode(ids[0])


def test_a_model_s_own_max_len_is_left_alone():
    def build(vocab):
        model = Layers(vocab)
        model.max_len = 999
        return model

    run = fit(TEXT, build=build, context=16, steps=1)
    assert run.model.max_len == 999 and len(run.generate("And", 40)) > 30


def test_muon_tells_a_wide_layer_from_the_output_layer():
    model = Layers(vocab=64)
    layer = model.layer
    expected = [layer.linear1, layer.linear2, layer.self_attn.out_proj]
    matrices = {each.weight for each in expected} | {layer.self_attn.in_proj_weight}
    assert set(map(id, hidden_matrices(model, 64))) == set(map(id, matrices))
