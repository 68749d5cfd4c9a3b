"""What a request may hold. Anything larger is refused, never truncated."""

MAX_QUESTIONS = 400
MAX_OPTIONS = 255
MAX_LEVELS = 10
MAX_PROMPTS = 10_000  # that one request makes: its questions, times their orders, times their groups of options
MAX_TOKENIZED = 2**22  # tokens in all of a request's texts, where text that prompts share counts once
MAX_NESTING = 64
MAX_VALUES = 500_000  # in a JSON document, whose parsing is paid for before any token can be counted

MAX_IMAGES = 8
MAX_IMAGE_MENTIONS = 10_000
MAX_IMAGE_PIXELS = 64_000_000
MAX_ASPECT = 200  # an image's longer side over its shorter one
MIN_MAX_PIXELS = 32 * 32  # the least that a request's `max_pixels` can be: the area of one token
MAX_IMAGE_BYTES = 256 * 2**20  # a file of this size holds the largest image without compression

MAX_MESSAGES = 4096
MAX_STOPS = 16
MAX_STOP_LENGTH = 256
DEFAULT_MAX_TOKENS = 1024  # the length of a generation that names no `max_tokens`

# Defaults, which `onelook.load` and `onelook serve` can change.
MAX_PROMPT_TOKENS = 32_768
MAX_REQUEST_TOKENS = 131_072
MAX_BODY_BYTES = 32 * 2**20
DEFAULT_MAX_PIXELS = 1568 * 1568
