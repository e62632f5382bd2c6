"""Minimax polynomials P, from the constant term up. Written by tools/fit_maths.py."""

# exp(x) = 1 + x P(x) for |x| < ln(2) / 2; relative error 9.2e-08
EXP = (
    0.9999997,
    0.4999915,
    0.16667648,
    0.041897867,
    0.008289737,
)

# expm1(x) = x + x**2 P(x) for |x| < ln(2) / 2; relative error 1.4e-08
EXPM1 = (
    0.49999997,
    0.16666546,
    0.041667435,
    0.008366258,
    0.0013870646,
)

# log1p(x) = x + x**2 P(x) for 1 + x from sqrt(1/2) to sqrt(2); relative error 3.0e-08
LOG1P = (
    -0.4999999,
    0.33333945,
    -0.25001776,
    0.1996224,
    -0.16570312,
    0.14916353,
    -0.14307742,
    0.08738832,
)

# atanh(x) = x + x**3 / 3 + x**5 P(x**2) for |x| < 3 - sqrt(8); relative error 8.5e-12
ATANH = (
    0.20000076,
    0.14273542,
    0.1170995,
)

# sin(x) = x + x**3 P(x**2) for |x| < pi / 4; relative error 6.3e-09
SIN = (
    -0.1666665,
    0.008331836,
    -0.00019472977,
)

# cos(x) = 1 + x**2 P(x**2) for |x| < pi / 4; relative error 6.5e-08
COS = (
    -0.4999983,
    0.041652594,
    -0.0013551561,
)

# erf(x) = y / (1 + y**2 / 4), with y = (x + x**3 P(x**2)) / Q(x**2), for |x| < ERF_IS_ONE;
# relative error 4.1e-08
ERF_IS_ONE = 3.9375
ERF_P = (
    0.24898998,
    0.027398663,
    0.0020640995,
)
ERF_Q = (
    0.88622695,
    0.23397619,
    0.04167797,
    0.004970795,
    8.00928e-05,
)
