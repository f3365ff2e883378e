"""The plumbing behind train.py and translate.py. No layer, search or optimizer lives here.

what to train    settings, flags, planning
files to text    headings, text_files, tables, own_corpus, hub, splits
text to batches  vocabulary, filters, corpus, batches
a run's parts    run, state, clock, log, scoring, checkpoint, guards, precision, launch
translating      translator, pasted_text
for all          model_file, commands, compat
"""
