"""Text that tokenizers disagree about when they are set up wrongly."""

TEXTS = [
    "Hello, world! It's what they've DONE, isn't it? I'LL see.",
    "def f(x):\n\tif x >= 10:\n        return x ** 2  # square\n\n\nprint(f(3))\n",
    "let camelCaseName = {a: [1, 2]}; // path/to/HTTPServer.js\n/* done */",
    "Family 👨‍👩‍👧‍👦, flag 🇯🇵, thumbs 👍🏽!",
    "你好世界。日本語のテキスト、한국어 문장.",
    "naïve café Ünïcödé Привет мир مرحبا नमस्ते",
    "1 12 123 1234 1234567890 3.14159 1,000,000 ½ ٣٤٥ x86_64",
    "a  b   c\t\td \n e\r\nf\u00a0g\u3000h\u200bi   ",
    "x\n\n  \n",
    "",
]
