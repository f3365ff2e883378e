"""The plumbing behind train.py and translate.py. No layer, search or optimizer lives here.

what to train    settings, flags
text to batches  splits, vocabulary, corpus, batches
a run's parts    run, state, log, scoring, checkpoint, guards, precision, launch
translating      translator, pasted_text
for all          model_file, commands, compat
"""
