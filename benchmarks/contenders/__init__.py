"""One adapter a library. Each runs in a fresh process, in that library's own environment.

An adapter has ``fit(job, seed) -> sample``, where ``sample(observation, n)`` returns a NumPy array,
and ``describe() -> str``. A contender such as ``bayesflow-FlowMatching`` names an estimator too, which
``fit`` then takes as a third argument. Only NumPy and the adapter's own library may be imported here.
"""
