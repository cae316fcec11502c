"""The thresholds and sample sizes that several detectors share."""

# A cause must explain this share of the mismatches. The rest may be a second, rare fault, or the
# tail of the noise.
NEARLY_ALL = 0.95
# A guess that fits this share of a few mismatches is worth verifying on all of them.
MOST = 0.7
# A pattern counts only if the odds against chance producing it are e^9, about 8000 to 1.
MIN_LOG_ODDS = 9.0
# The probability of a coincidence is taken to be at least this, since a small sample cannot show
# that it is lower.
MIN_CHANCE = 0.02
# A pattern needs at least this many mismatches, since some pattern fits any two.
MIN_MISMATCHES = 3
# Fewer errors than this show no pattern, whatever made them.
MIN_ERRORS_FOR_PATTERN = 16
# Smaller whole numbers turn up by coincidence: 2 is a factor in many bugs and the length of many
# axes, and one index in four is a multiple of 4. Nothing is explained by such a number.
MIN_TELLING_NUMBER = 8

SMALL_SAMPLE = 256  # gives a share to within a few percent
LARGE_SAMPLE = 4096  # gives a share to within one percent
EXHAUSTIVE_SIZE = 2**17  # Up to this size, a cause is verified on every element.
MAX_AXES = 6  # Guesses multiply with each axis, so only this many of the last axes are searched.
