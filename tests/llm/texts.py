"""Texts on which tokenizers differ, a corpus to train small ones on, and a chat."""

TEXTS = [
    "",
    " ",
    "Hello world",
    " Hello  world ",
    "the    theme\n\n1. is  12345 , isn't it ? IT'S helloWorld/\n",
    "\ttabs\r\nand lines\n \n",
    "cafe\u0301 café Straße 日本語 😀👩‍👩‍👧",
    "▁literal ▁▁marks \ufffd \x00",
]
CORPUS = [
    "Hello world, the theme of these lines is the weather in the northern hills. It's there, isn't it?",
    "A compiler reads a graph of tensors and writes kernels; their speed depends on memory and caches.",
    "Numbers such as 12345 and 1234 or 123 stand beside words like helloWorld and IT'S in the café.",
    "    indented    text with    runs of spaces,\n\nblank lines\n\n1. and lists/\n",
    "The user asks a question, the assistant answers, and the system watches quietly from behind.",
] * 4
CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": " Is the café open? 😀"},
    {"role": "assistant", "content": "It's <b>there</b>."},
    {"role": "user", "content": "12345"},
]
TEMPLATE = """{{ bos_token }}{% for message in messages %}
    {% if message.role == 'assistant' %}
        {% generation %}{{ message.content ~ eos_token }}{% endgeneration %}
    {% else %}
[{{ message.role }}] {{ message.content }}{{ eos_token }}
    {% endif %}
{% endfor %}
{% if add_generation_prompt %}[assistant]{% endif %}
"""
