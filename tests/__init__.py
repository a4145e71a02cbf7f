import sys

# Stock models would use FLA, which tunes for minutes and rounds float32 to TF32.
sys.modules["fla"] = None
