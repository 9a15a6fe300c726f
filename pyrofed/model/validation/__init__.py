"""A client's side of the set-up: checks of the model and data, and its report.

Start with `checked_clients`. Four terms recur:

- *Reference points* are two sets of values of the latent sites, at which the checks are made.
- A *reference run* is a run of plain Pyro at the first of them. Faster ways must agree with it.
- *Made-up arguments* have the types and shapes of a client's, and none of its values.
- A *fingerprint* is a few numbers by which two parties can tell whether they have the same prior.
"""
