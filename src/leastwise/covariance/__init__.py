"""Sandwich covariances, from one more pass over the rows. They match R's sandwich package.

In the factor's orthonormal basis the bread is the identity, so only the meat is summed: the products of the scores,
each of which is a row's coordinates times its weighted residual.
"""

from leastwise.covariance import over_time
from leastwise.covariance.clusters import compute_clustered_covariance
from leastwise.covariance.covariance_spec import CovarianceSpec, CovarianceType
from leastwise.covariance.heteroskedastic import compute_hc_covariance
from leastwise.covariance.newey_west import compute_newey_west
from leastwise.design.selection import TrainingDataset
from leastwise.results.covariance import Covariance
from leastwise.results.inference import Inference
from leastwise.results.predictor import Predictor


def compute_inference(
    predictor: Predictor, covariance_spec: CovarianceSpec, dataset: TrainingDataset | None
) -> Inference:
    """Return the inference for least-squares estimates. All but classical errors need `dataset`."""
    classical = Inference(predictor)
    if covariance_spec.kind is CovarianceType.CLASSICAL or dataset is None:
        return classical
    if not classical.df_resid:
        return Inference(predictor, Covariance("robust"))  # undefined without residual degrees of freedom
    return Inference(predictor, compute_sandwich(predictor, covariance_spec, dataset))


def compute_sandwich(predictor: Predictor, covariance_spec: CovarianceSpec, dataset: TrainingDataset) -> Covariance:
    """Return the meat, which for least squares is the covariance."""
    if covariance_spec.kind is CovarianceType.CLUSTERED:
        return compute_clustered_covariance(predictor, dataset)
    if covariance_spec.kind.is_hac and (timeline := dataset.spec.timeline):
        compute_covariance = (
            over_time.compute_newey_west_by_period
            if covariance_spec.kind is CovarianceType.NEWEY_WEST
            else over_time.compute_driscoll_kraay
        )
        return compute_covariance(predictor, dataset, timeline, covariance_spec.lags)
    if covariance_spec.kind is CovarianceType.NEWEY_WEST:
        return compute_newey_west(predictor, dataset, covariance_spec.lags)
    return compute_hc_covariance(predictor, dataset, covariance_spec.kind)
