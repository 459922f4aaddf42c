import datetime

import pytest
import torch
import transformers

from latentcert.errors import InputError
from latentcert.lm.prompts import ModelSettings, PromptEncoder
from latentcert.workers.scheduler import Scheduler
from tests.lm.reference import assert_reads_as_reference, model_of
from tests.tiny_models import BEGIN, END, LIMIT, tiny_model, tiny_tokenizer

DAY = datetime.date(2025, 1, 1)
CHAT = "{{ bos_token }}user: {{ messages[0].content }}{{ '\\nassistant:\\n' }}"
THINKING = CHAT + "{% if enable_thinking is defined and not enable_thinking %}<think></think>{% endif %}"


@pytest.fixture(scope="module")
def model():
    return tiny_model("qwen3")


@pytest.mark.parametrize(("text", "chat"), [("the jar", True), ("the jar", False), (f"{BEGIN}the", False)])
def test_a_prompt_has_exactly_one_beginning_token_and_no_end_token(text, chat):
    tokenizer = tiny_tokenizer(f"{BEGIN} $A {END}", CHAT)
    (tokens,) = PromptEncoder(tokenizer, "", chat, None, None, DAY).encode([text])
    assert tokens[0] == tokenizer.bos_token_id
    assert not {tokenizer.bos_token_id, tokenizer.eos_token_id} & set(tokens[1:])


def test_the_thinking_mode_must_be_explicit_and_shows_in_the_final_token(model):
    def read(template=THINKING, **mode):
        tokenizer = tiny_tokenizer(chat_template=template)
        return model_of(model, tokenizer, chat_template=True, **mode).answer(["the jar"], Scheduler())

    with pytest.raises(InputError, match="Set thinking = false"):
        read()
    with pytest.raises(InputError, match="no such switch"):
        read(CHAT, thinking=True)
    with pytest.raises(InputError, match="has no chat template"):
        read(None)
    at_once = read(thinking=False)
    assert (read(thinking=True).final_tokens, at_once.final_tokens) == (["\n"], [">"])
    assert 0 < at_once.answer_mass[0] < 1
    assert_reads_as_reference(at_once, model, [f"{BEGIN}user: the jar\nassistant:\n<think></think>"], gap="")


def test_a_chat_template_that_fails_is_an_input_error():
    tokenizer = tiny_tokenizer(chat_template="{{ raise_exception('a system message comes first') }}")
    with pytest.raises(InputError, match=r"system message comes first.*chat_template = false"):
        PromptEncoder(tokenizer, "", True, None, None, DAY)


@pytest.mark.parametrize(("text", "answers"), [("a red", []), ("a", ["red"])])
def test_a_token_that_the_model_lacks_is_refused(text, answers):
    (red,) = tiny_tokenizer().encode(" red")
    with pytest.raises(InputError, match=f'Row "x": the tokenizer gives the token {red}, but the model knows only'):
        model_of(tiny_model("llama", vocab_size=red), answers=answers).validate([text], ["x"])


def test_answers_that_begin_alike_are_refused(model):
    with pytest.raises(InputError, match=r'Row "a".*"light blue" and "light red".* light'):
        model_of(model, answers=["light blue", "light red"]).validate(["the jar is"], ["a"])


def test_an_answer_takes_the_token_that_follows_its_own_prompt():
    tokenizer, texts = tiny_tokenizer(), ["the jar is", "the jar is\n"]
    encoder = PromptEncoder(tokenizer, "", False, None, None, DAY)
    tokens = encoder.answer_tokens(texts, encoder.encode(texts), ["red"], str)
    assert [tokenizer.decode(row) for row in tokens] == [" red", "red"]


def test_an_answer_that_merges_with_its_prompt_is_refused(model):
    with pytest.raises(InputError, match=r'Row "b".*without a space'):
        model_of(model).validate(["the jar is", "the jar is "], ["a", "b"])


def test_the_prefix_and_the_answer_prefix_are_used(model):
    reading = model_of(model, prefix="the cup is red. ", answer_prefix="").answer(["jar:"], Scheduler())
    assert_reads_as_reference(reading, model, ["the cup is red. jar:"], gap="")


def test_a_prompt_one_token_over_the_limit_is_refused(model):
    with pytest.raises(InputError, match=rf'Row "over".* {LIMIT + 1} tokens.* {LIMIT}\.'):
        model_of(model).validate([" red" * LIMIT, " red" * (LIMIT + 1)], ["full", "over"])


def test_an_encoder_that_counts_positions_from_its_padding_token_reads_fewer():
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    config = transformers.RobertaConfig(vocab_size=len(tiny_tokenizer()), max_position_embeddings=12, **sizes)
    encoder = transformers.RobertaModel(config)
    encoder(input_ids=torch.full((1, 10), 5))
    with pytest.raises(InputError, match=r'Row "over".* 11 tokens.* 10\.'):
        model_of(encoder).validate([" red" * 10, " red" * 11], ["full", "over"])


def test_an_empty_prompt_and_a_position_outside_one_are_refused(model):
    with pytest.raises(InputError, match='Row "b": the prompt is empty'):
        model_of(model, prefix="the").validate(["jar", ""], ["a", "b"])
    with pytest.raises(InputError, match='Row "b": position = -2'):
        model_of(model, position=-2).validate(["the jar", "the"], ["a", "b"])


def test_a_template_that_prints_the_date_gets_the_studys_own(model):
    tokenizer = tiny_tokenizer(chat_template="{{ strftime_now('%d %b %Y') }} " + CHAT)
    for settings, day in (({}, "01 Jan 2025"), ({"date": "2031-03-04"}, "04 Mar 2031")):
        reading = model_of(model, tokenizer, chat_template=True, **settings).answer(["the jar"], Scheduler())
        assert_reads_as_reference(reading, model, [f"{day} {BEGIN}user: the jar\nassistant:\n"], gap="")


def test_the_lexical_window_holds_the_users_words_and_not_the_template(model):
    chatting = model_of(model, tiny_tokenizer(chat_template=CHAT), chat_template=True)
    want = model.model.embed_tokens.weight[tiny_tokenizer().encode(" red jar")].mean(0).detach().numpy()
    assert chatting.embed(["the red jar"], 2, Scheduler())[0] == pytest.approx(want)


def test_a_published_name_keeps_a_hub_name_whole_and_only_the_end_of_a_folder(tmp_path, monkeypatch):
    (tmp_path / "models/mine").mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    given = ["owner/model", "models/mine", f"{tmp_path}/models/mine/"]
    assert [ModelSettings(model=name).public_name for name in given] == ["owner/model", "mine", "mine"]
