"""A Hugging Face `Trainer` that is given the toolkit's `Loader`."""

import json
import os

import numpy as np
import pytest

from toolkit import ToolkitError, runs
from toolkit.datasets import Loader, MapDataset

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
accelerate = pytest.importorskip("accelerate")
pytestmark = pytest.mark.filterwarnings("ignore:.*pin_memory")

TEXTS = [np.random.default_rng(n).integers(3, 16, 2 + n % 5).tolist() for n in range(9)]
QUIET = {"report_to": [], "use_cpu": True, "disable_tqdm": True, "save_strategy": "no"}


def tiny(kind, head="CausalLM", **options):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 16}
    tokens = {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 2}
    usual = {**sizes, **tokens, "intermediate_size": 16, "initializer_range": 0.5}
    config = transformers.AutoConfig.for_model(kind, **usual | options)
    return getattr(transformers, f"AutoModelFor{head}").from_config(config)


@pytest.fixture
def attached(tmp_path):
    """Make a trainer outside any run, where it takes loaders too."""

    def make(model, arguments=None, **options):
        arguments = transformers.TrainingArguments(tmp_path / "out", **QUIET | (arguments or {}))
        return runs.current().attach(transformers.Trainer(model, arguments, **options))

    return make


def loader(items=None, order="default", **options):
    items = items or [{"input_ids": text} for text in TEXTS]
    return Loader(MapDataset(items, seq_ordering=order), **options)


@torch.no_grad()
def one_by_one(model, labels):
    model.eval()
    return [
        model(input_ids=torch.tensor([text]), labels=torch.tensor([label]))
        for text, label in zip(TEXTS, labels, strict=True)
    ]


def mean_over_tokens(model):
    losses = [output.loss.item() for output in one_by_one(model, TEXTS)]
    return np.average(losses, weights=[len(text) - 1 for text in TEXTS])


BATCHINGS = [
    {"batch_size": 8},
    {"max_frames": 12, "order": "random"},
    {"batch_size": 4, "pad_to_multiple": 3},
]


@pytest.mark.parametrize("options", [*BATCHINGS, {"batch_size": 2, "pack": 8}])
def test_a_language_models_eval_loss_is_the_mean_over_its_tokens(attached, options):
    model = tiny("llama")
    found = attached(model).evaluate(loader(**options))["eval_loss"]
    assert found == pytest.approx(mean_over_tokens(model), rel=1e-5)


def test_a_batch_without_a_labelled_token_does_not_count_and_a_nan_does(attached):
    model = tiny("llama")
    items = [{"input_ids": text} for text in [*TEXTS, [5]]]
    found = attached(model).evaluate(loader(items, batch_size=9))["eval_loss"]
    assert found == pytest.approx(mean_over_tokens(model), rel=1e-5)
    model.lm_head.weight.data[0] = torch.nan
    assert np.isnan(attached(model).evaluate(loader(batch_size=9))["eval_loss"])


@pytest.mark.parametrize("kind", ["bert", "llama"])
@pytest.mark.parametrize("options", BATCHINGS)
def test_a_classifier_counts_each_sequence_once_and_predicts_in_the_datasets_order(
    attached, kind, options
):
    model, labels = tiny(kind, "SequenceClassification"), [len(text) % 2 for text in TEXTS]
    items = [{"input_ids": text, "label": len(text) % 2, "source": "web"} for text in TEXTS]
    alone, found = one_by_one(model, labels), attached(model).predict(loader(items, **options))
    assert found.metrics["test_loss"] == pytest.approx(np.mean([x.loss for x in alone]), rel=1e-5)
    assert found.label_ids.tolist() == labels
    np.testing.assert_allclose(found.predictions, torch.cat([x.logits for x in alone]), atol=1e-4)


def test_packed_rows_are_predicted_with_a_row_for_each_sequence(attached):
    model = tiny("llama", "TokenClassification", num_labels=16)
    items = [{"input_ids": text, "labels": text} for text in TEXTS]
    found = attached(model).predict(loader(items, batch_size=2, pack=8))
    for text, alone, row, labels in zip(TEXTS, one_by_one(model, TEXTS), *found[:2], strict=True):
        np.testing.assert_allclose(row[: len(text)], alone.logits[0], atol=1e-4)
        assert labels.tolist() == text + [-100] * (6 - len(text))


def test_metrics_that_are_computed_batch_by_batch_see_all_and_hear_of_the_last(attached):
    rows = []

    def count(prediction, compute_result):
        rows.append(len(prediction.label_ids))
        return {"rows": sum(rows)} if compute_result else None

    trainer = attached(tiny("llama"), {"batch_eval_metrics": True}, compute_metrics=count)
    assert trainer.evaluate(loader(batch_size=4))["eval_rows"] == 9


def test_an_evaluation_reads_all_of_a_loader_and_leaves_it_where_it_was(attached):
    model, data = tiny("llama"), loader(order="random", batch_size=2)
    trainer = attached(model, {"max_steps": 2}, train_dataset=data)
    trainer.train()
    before = data.state_dict()
    assert trainer.evaluate(data)["eval_loss"] == pytest.approx(mean_over_tokens(model), rel=1e-5)
    assert (data.state_dict(), data.fixed_epoch) == (before, None)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("kind", "head"), [("bloom", "CausalLM"), ("mamba", "CausalLM"), ("convbert", "MaskedLM")]
)
def test_packing_is_refused_where_documents_see_each_other(attached, kind, head, dtype):
    model = tiny(kind, head, initializer_range=0.02).to(dtype)
    items = [{"input_ids": text, "labels": text} for text in TEXTS]
    with pytest.raises(ToolkitError, match=r"see each other.*Remove pack"):
        attached(model, train_dataset=loader(items, batch_size=2, pack=8)).train()
    before = [{"input_ids": [3, 4, 5, 6], "labels": [3, 4, 5, 6], "position_ids": [0, 1, 0, 1]}]
    with pytest.raises(ToolkitError, match="see each other"):
        attached(model).evaluate(loader(before, batch_size=2))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", ["gpt2", "mixtral"])
def test_packing_is_accepted_where_they_do_not(attached, kind, dtype):
    model = tiny(kind, num_key_value_heads=2).to(dtype)
    found = attached(model).evaluate(loader(batch_size=2, pack=8))["eval_loss"]
    assert found == pytest.approx(mean_over_tokens(model), rel=0.02)


@pytest.mark.parametrize("kind", ["bert", "roberta"])
def test_an_encoder_is_packed_only_if_that_leaves_its_loss_as_it_is(attached, kind):
    """BERT keeps documents apart in newer versions of transformers. RoBERTa counts from 2."""
    trainer = attached(tiny(kind, "MaskedLM"))
    items = [{"input_ids": text, "labels": text} for text in TEXTS]
    alone = trainer.evaluate(loader(items, batch_size=1))["eval_loss"]
    if kind == "bert" and not transformers.__version__.startswith("4."):
        packed = trainer.evaluate(loader(items, batch_size=2, pack=8))["eval_loss"]
        assert packed == pytest.approx(alone, rel=1e-5)
    else:
        with pytest.raises(ToolkitError, match="Remove pack"):
            trainer.evaluate(loader(items, batch_size=2, pack=8))


def test_padding_behind_a_lone_document_is_harmless_only_if_the_model_never_looks_ahead(attached):
    items = [{"input_ids": [3, 4, 5], "labels": [3, 4, 5]}] * 2
    trainer = attached(tiny("bloom"))
    alone, packed = (trainer.evaluate(loader(items, batch_size=2, pack=n)) for n in (None, 4))
    assert packed["eval_loss"] == pytest.approx(alone["eval_loss"], rel=1e-5)
    with pytest.raises(ToolkitError, match="see each other"):
        attached(tiny("convbert", "MaskedLM")).evaluate(loader(items, batch_size=2, pack=4))


@pytest.mark.parametrize(
    ("head", "answers"),
    [
        ("SequenceClassification", {"label": 1}),
        ("SequenceClassification", {}),
        ("QuestionAnswering", {"start_positions": 0, "end_positions": 1}),
    ],
)
def test_packing_is_refused_for_a_model_with_one_answer_in_a_row(attached, head, answers):
    items = [{"input_ids": text, **answers} for text in TEXTS]
    with pytest.raises(ToolkitError, match="one answer for each row"):
        attached(tiny("llama", head)).predict(loader(items, batch_size=2, pack=8))


def test_a_trainer_that_is_not_attached_trains_and_resumes_from_a_loader(tmp_path):
    def train(checkpoint=None):
        options = QUIET | {"save_strategy": "steps", "save_steps": 4, "num_train_epochs": 2}
        arguments = transformers.TrainingArguments(tmp_path, learning_rate=0.1, **options)
        data = loader(order="random", batch_size=3)
        trainer = transformers.Trainer(tiny("llama"), arguments, train_dataset=data)
        assert trainer.train(checkpoint).global_step == 6
        return trainer.model.lm_head.weight.tolist()

    assert train() == train(str(tmp_path / "checkpoint-4"))


def test_trying_the_packing_changes_no_number(attached):
    class Noisy(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(()))
            self.register_buffer("calls", torch.zeros(()))

        def forward(self, input_ids, labels):
            self.calls += 1
            seen.append((self.training, self.calls.item(), torch.rand(()).item(), np.random.rand()))
            kept = input_ids[labels != -100]
            return {"loss": (self.weight * kept).mean()}

    def train(**options):
        items = [{"input_ids": text, "labels": text} for text in TEXTS]
        data = loader(items, batch_size=2, **options)
        attached(Noisy(), {"max_steps": 2}, train_dataset=data).train()

    seen = []
    train()
    train(pack=8)
    assert [mode for mode, *_ in seen] == [True] * 2 + [False] * 3 + [True] * 2
    assert seen[:2] == seen[-2:]


def test_a_language_model_gets_the_other_keys_that_it_takes(attached):
    model = tiny("gpt2").eval()
    inputs = {"input_ids": [3, 4, 5], "token_type_ids": [0, 7, 7]}
    found = attached(model).evaluate(loader([{**inputs, "score": 0.5}], batch_size=1))
    tensors = {name: torch.tensor([values]) for name, values in inputs.items()}
    expected = model(**tensors, labels=tensors["input_ids"]).loss.item()
    assert found["eval_loss"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.processes
@pytest.mark.filterwarnings("ignore:.*fork")
def test_ranks_with_uneven_batches_count_each_sequence_once(tmp_path):
    def work(rank):
        torch.set_num_threads(1)  # A fork has none of the pool's threads.
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2")
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0", LOCAL_WORLD_SIZE="2")
        store = f"file://{tmp_path}/store"
        torch.distributed.init_process_group("gloo", store, rank=rank, world_size=2)
        arguments = transformers.TrainingArguments(tmp_path / "out", **QUIET)
        trainer = runs.current().attach(transformers.Trainer(tiny("llama"), arguments))
        found = [
            trainer.predict(loader(fixed_epoch=1, **options))
            for options in (
                {"batch_size": 1, "uneven": "allow", "shard": True},
                {"max_frames": 12, "order": "random", "shard": True},
                {"batch_size": 1, "pack": 8, "shard": True},
                {"batch_size": 4, "shard": False},
            )
        ]
        found = [(each.metrics["test_loss"], each.label_ids[:, 1].tolist()) for each in found]
        (tmp_path / f"{rank}.json").write_text(json.dumps([arguments.world_size, found]))

    expected = [pytest.approx(mean_over_tokens(tiny("llama")), rel=1e-5), [t[1] for t in TEXTS]]
    torch.multiprocessing.start_processes(work, nprocs=2, start_method="fork")
    for rank in range(2):
        assert json.loads((tmp_path / f"{rank}.json").read_text()) == [2, [expected] * 4]


@pytest.fixture
def fine_tuner(tmp_path):
    trl, tokenizers = pytest.importorskip("trl"), pytest.importorskip("tokenizers")
    words = tokenizers.models.WordLevel({str(number): number for number in range(16)}, "0")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words), eos_token="0", pad_token="2"
    )

    def make(data, **options):
        arguments = trl.SFTConfig(tmp_path / "out", bf16=False, max_steps=1, **QUIET, **options)
        datasets = {"train_dataset": data, "eval_dataset": {"dev": loader(batch_size=4)}}
        return trl.SFTTrainer(tiny("llama"), arguments, processing_class=tokenizer, **datasets)

    return make


@pytest.mark.parametrize("pack", [None, 8])
@pytest.mark.parametrize("only_completions", [None, False])
def test_trls_trainer_takes_loaders(tmp_path, fine_tuner, pack, only_completions):
    masks = [[0] * (len(text) - 1) + [1] for text in TEXTS]
    items = [{"input_ids": t, "completion_mask": m} for t, m in zip(TEXTS, masks, strict=True)]
    trainer = fine_tuner(
        loader(items, batch_size=9, pack=pack), completion_only_loss=only_completions
    )
    expected = whole = mean_over_tokens(tiny("llama"))
    if only_completions is None:
        last = [[-100] * (len(text) - 1) + text[-1:] for text in TEXTS]
        expected = np.mean([output.loss for output in one_by_one(tiny("llama"), last)])
    with runs.start({}, dir=tmp_path / "run") as run:
        assert run.attach(trainer).evaluate()["eval_dev_loss"] == pytest.approx(whole, rel=1e-4)
        assert trainer.evaluate(loader(batch_size=2))["eval_loss"] == pytest.approx(whole, rel=1e-4)
        assert trainer.train().training_loss == pytest.approx(expected, rel=1e-4)


def test_trls_trainer_refuses_a_loader_that_lacks_what_it_would_train_on(fine_tuner):
    with pytest.raises(ToolkitError, match="does not tokenize"):
        fine_tuner(loader([{"text": "elm"}], batch_size=1))
    with pytest.raises(ToolkitError, match="needs 'assistant_masks'"):
        fine_tuner(loader(batch_size=1), assistant_only_loss=True)
