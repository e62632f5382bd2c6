"""SciPy and scikit-learn on graphc's arrays, against themselves on NumPy's. `--all` tries more."""

import sys

import numpy as np
import sklearn
from scipy import cluster, differentiate, fft, integrate, optimize, signal, special, stats
from sklearn import (
    decomposition,
    discriminant_analysis,
    linear_model,
    metrics,
    mixture,
    model_selection,
    preprocessing,
)

import graphc as gc
import graphc.array_api as xp

FEW = {
    "softmax": lambda x, y: special.softmax(x, axis=1),
    "zscore": lambda x, y: stats.zscore(x),
    "rfft": lambda x, y: fft.rfft(x, axis=0),
    "pca": lambda x, y: abs(decomposition.PCA(2, svd_solver="full").fit_transform(x)),
    "accuracy": lambda x, y: metrics.accuracy_score(y[1:], y[:-1]),
}
MORE = {
    "logsumexp": lambda x, y: special.logsumexp(x, axis=0),
    "ttest": lambda x, y: stats.ttest_ind(x[:, 0], x[:, 1]).pvalue,
    "pearsonr": lambda x, y: stats.pearsonr(x[:, 0], x[:, 1]).statistic,
    "describe": lambda x, y: stats.describe(x).kurtosis,
    "gmean": lambda x, y: stats.gmean(abs(x)),
    "entropy": lambda x, y: stats.entropy(abs(x)),
    "rankdata": lambda x, y: stats.rankdata(x[:, 0]),
    "whiten": lambda x, y: cluster.vq.whiten(x),
    "trapezoid": lambda x, y: integrate.trapezoid(x),
    "fftconvolve": lambda x, y: signal.fftconvolve(x[:, 0], x[:5, 1]),
    "hilbert": lambda x, y: signal.hilbert(x[:, 0]),
    "dct": lambda x, y: fft.dct(x),
    "rosen": lambda x, y: optimize.rosen_der(x[:, 0]),
    "derivative": lambda x, y: differentiate.derivative(lambda t: t * t * t, x[0, :]).df,
    "scaler": lambda x, y: preprocessing.StandardScaler().fit_transform(x),
    "min_max": lambda x, y: preprocessing.MinMaxScaler().fit_transform(x),
    "normalize": lambda x, y: preprocessing.normalize(x),
    "labels": lambda x, y: preprocessing.LabelEncoder().fit_transform(y),
    "ridge": lambda x, y: linear_model.Ridge(solver="svd").fit(x, x[:, 0] * x[:, 1]).predict(x),
    "logistic": lambda x, y: linear_model.LogisticRegression().fit(x, y).predict(x),
    "lda": lambda x, y: discriminant_analysis.LinearDiscriminantAnalysis().fit(x, y).predict_proba(x),
    "mixture": lambda x, y: (
        mixture.GaussianMixture(2, init_params="random", random_state=0, max_iter=9, tol=9).fit(x).means_
    ),
    "r2": lambda x, y: metrics.r2_score(x[:, 0], x[:, 1]),
    "f1": lambda x, y: metrics.f1_score(y[1:], y[:-1], average="macro"),
    "distances": lambda x, y: metrics.pairwise.euclidean_distances(x, x[:3, :] + 1),
    "split": lambda x, y: model_selection.train_test_split(x, random_state=0)[0],
}

if __name__ == "__main__":
    sklearn.set_config(array_api_dispatch=True)
    rng = np.random.default_rng(0)
    labels = rng.integers(3, size=40)
    points = rng.standard_normal((40, 4)) + labels[:, None]
    for name, call in (FEW | MORE if "--all" in sys.argv else FEW).items():
        expected = call(points, labels)
        for make in (gc.tensor, xp.asarray):
            found = call(make(points), make(labels))
            assert isinstance(found, gc.Tensor) or isinstance(expected, float), (name, type(found))
            np.testing.assert_allclose(np.asarray(found), expected, 1e-6, 1e-9, err_msg=name)
            print(f"{name} on {make.__name__} agrees")
