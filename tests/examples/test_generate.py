from examples.generate import chat
from tests.decoders import compiled, exported_decoder, greedy, session


class Letters:
    """A tokenizer with a token for each letter, and a template that starts each turn with its role's initial."""

    all_special_ids = ()
    _FIRST = 0x400

    def apply_chat_template(self, messages, add_generation_prompt, return_dict):
        turns = [*messages, *[{"role": "assistant", "content": ""}] * add_generation_prompt]
        return [ord(letter) % self._FIRST for turn in turns for letter in turn["role"][0] + turn["content"]]

    def decode(self, tokens):
        return "".join(chr(self._FIRST + token) for token in tokens)


def test_each_reply_is_onnxruntimes_for_all_the_turns_before_it(capsys):
    tokenizer = Letters()
    messages = chat(compiled(exported_decoder), tokenizer, ["Hello", "And then?"], max_tokens=12)
    for turn in (1, 3):
        prompt = tokenizer.apply_chat_template(messages[:turn], True, False)
        assert messages[turn]["content"] == tokenizer.decode(greedy(session(exported_decoder), prompt, 12))
    assert capsys.readouterr().out.split() == [messages[1]["content"], messages[3]["content"]]
