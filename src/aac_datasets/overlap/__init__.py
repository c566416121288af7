"""Find the clips that datasets share, by source id or by audio, and check train/test leakage.

`comparison.compare` and `leakage.find_leakage` are the entry points. To compare audio, `pipeline`
computes each clip's `fingerprint` and keeps it in the `store`. `matching` then proposes pairs from
an index of hash keys, and `verification` accepts or rejects each pair. No module imports torch.

The comparison by audio:

1. Peaks. In the 8 kHz spectrogram (128 ms window, 16 ms hop, 30 to 3,600 Hz), a peak is distinctive
   if it is the maximum at its frequency for 1.1 s on each side, which excludes steady tones and
   fast repeats. A few background peaks per second cover the intervals between events.
2. Keys. Each distinctive peak is hashed with the time and frequency deltas to 2 to 4 neighbors.
3. Candidates. Two equal keys at one offset propose a pair, or three if they are from one instant.
   Keys with over 1,000 uses are ignored.
4. Verification. The phase score must be at least 40, which rejects similar sounds and shared hum.
   At least 0.35 of the peaks must coincide over 2 s or more, which rejects one click over different
   backgrounds. If fewer than 10 instants add evidence, at most 0.25 of the peaks may recur within
   either clip, which rejects a slow tick.

The index takes 8 bytes per key, at 33 to 46 keys per second. Matching uses one core, and is close
to linear below 900 to 6,000 hours, where chance hits start to outnumber the keys.
"""
