"""The kinds of statistic: how each folds samples, merges states and is finished."""
