import atexit
import gc
import sys

# Stock models would use FLA, which tunes for minutes and rounds float32 to TF32.
sys.modules["fla"] = None

# At the usual thresholds, a tenth of the time of imports and tracers goes to the collector.
USUAL_THRESHOLDS = gc.get_threshold()
gc.set_threshold(100_000, 20, 20)
atexit.register(gc.freeze)  # or the interpreter walks through everything as it ends
