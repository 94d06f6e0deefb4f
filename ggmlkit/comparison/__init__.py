"""How two models differ. Each stage that a text passes has one comparer, which all flags share.

settings, vocabulary, tensors    the models as data
outputs                          what they compute, by their head's own measure
diff, check, perplexity          --diff, --check and --against, each of some of those stages
explaining/, taking              --explain, which has them all, and the mends that it offers
"""
