# FORWARD
from graphrl.text import decode as decode
from graphrl.text import read_bytes as read_bytes
