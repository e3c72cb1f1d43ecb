"""Links whose computation spans ranks."""

from dynchain.distributed.links._batch_normalization import MultiNodeBatchNormalization, create_mnbn_model
from dynchain.distributed.links._model_parallel import MultiNodeChainList, create_multi_node_n_step_rnn

__all__ = ["MultiNodeBatchNormalization", "MultiNodeChainList", "create_mnbn_model", "create_multi_node_n_step_rnn"]
