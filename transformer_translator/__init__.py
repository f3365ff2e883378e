"""The plumbing behind train.py and translate.py. No layer, search or optimizer lives here.

A module imports only those after it. The parts of a run get train.py's Run as `run`.

training  compat, run, launch, scoring, checkpoint, guards, log, clock, state, precision,
          planning, flags
data      corpus, batches, filters, splits, hub, own_corpus, tables, text_files, headings
text      translator, pasted_text, stand_ins, words, habits
shared    settings, vocabulary, model_file, commands
"""
