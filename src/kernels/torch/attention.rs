//! libtorch's fused attention, differentiated by libtorch's own autograd.
//!
//! Whole causal rows are one call, which keeps no scores. Anything else needs a mask, which would
//! make the memory quadratic: then the queries go in blocks, and the backward pass runs each again.

use burn::backend::LibTorch;
use burn::tensor::{DType, Tensor};
use tch::Kind;

use super::Torch;
use super::bridge::{Operand, kind, wrap};
use crate::kernels::fused::{AttentionBackward, WholeAttention, cast, join};
use crate::kernels::visible::{BLOCK_LEN, QueryBlock, Visible, fold, unfold};

impl WholeAttention for Torch {
    fn attend(
        &self,
        [queries, keys, values]: [Tensor<4>; 3],
        visible: &Visible,
        wants_gradients: bool,
    ) -> (Tensor<4>, Option<AttentionBackward>) {
        let dtype = queries.dtype();
        let compute = keys.dtype();
        let is_whole = visible.is_causal() && has_flash_kernel(&keys);
        let inputs = [cast(queries, compute), keys, values];
        let (out, backward) = if is_whole {
            causal(inputs, wants_gradients)
        } else {
            in_blocks(inputs, visible.blocks(BLOCK_LEN))
        };
        let backward: AttentionBackward = Box::new(move |grad| {
            let [queries, keys, values] = backward(cast(grad, compute));
            [cast(queries, dtype), keys, values]
        });
        (cast(out, dtype), wants_gradients.then_some(backward))
    }

    /// Only the CPU's kernel hands out its log-sum-exp under any mask.
    fn attend_part(
        &self,
        [queries, keys, values]: [Tensor<4>; 3],
        visible: &Visible,
    ) -> Option<[Tensor<4>; 2]> {
        if Operand::new(keys.clone()).device() != tch::Device::Cpu {
            return None;
        }
        let [_, seq, heads, _] = queries.dims();
        let key_heads = keys.dims()[1];
        let inputs = [fold(cast(queries, keys.dtype()), key_heads), keys, values];
        let mut outs = Vec::new();
        let mut log_sums = Vec::new();
        for block in visible.blocks(BLOCK_LEN) {
            let [out, log_sum] = run_part(&inputs, &block, heads / key_heads);
            outs.push(out);
            log_sums.push(log_sum);
        }
        Some([outs, log_sums].map(|parts| unfold(join(parts, 2), seq)))
    }
}

/// Elsewhere, libtorch may build and keep the scores of grouped heads. CUDA's kernel needs 16 bits
/// and a card of the age that has bf16, so f16 is no sign of it.
fn has_flash_kernel(keys: &Tensor<4>) -> bool {
    let keys = Operand::new(keys.clone());
    match keys.device() {
        tch::Device::Cpu => true,
        tch::Device::Cuda(_) => keys.kind() == Kind::BFloat16,
        _ => false,
    }
}

fn causal(inputs: [Tensor<4>; 3], wants_gradients: bool) -> (Tensor<4>, AttentionBackward) {
    let seq = inputs[0].dims()[1] as i64;
    let graph = Graph::run(inputs, wants_gradients, |[queries, keys, values]| {
        // A cache has room for more keys than it holds.
        let [keys, values] = [keys, values].map(|all| all.narrow(2, 0, seq));
        let queries = queries.transpose(1, 2);
        let no_mask = None::<tch::Tensor>;
        let out = tch::Tensor::scaled_dot_product_attention(
            &queries, &keys, &values, no_mask, 0.0, true, None, true,
        );
        out.transpose(1, 2)
    });
    (graph.out.clone(), Box::new(|grad| graph.backward(grad)))
}

fn in_blocks(inputs: [Tensor<4>; 3], blocks: Vec<QueryBlock>) -> (Tensor<4>, AttentionBackward) {
    let [queries, keys, values] = inputs;
    let [_, seq, heads, _] = queries.dims();
    let key_heads = keys.dims()[1];
    let group = heads / key_heads;
    let inputs = [fold(queries, key_heads), keys, values];

    let parts = blocks
        .iter()
        .map(|block| run_block(&inputs, block, group, false).out);
    let out = unfold(join(parts.collect(), 2), seq);
    let backward = move |grad| {
        let grad = fold(grad, key_heads);
        let mut grad_queries = Vec::new();
        let sums = [&inputs[1], &inputs[2]].map(|input| {
            let zeros = Tensor::<4>::zeros(input.dims(), (&input.device(), DType::F32));
            Operand::new(zeros).into_unshared()
        });
        for block in &blocks {
            let grad = block.query_rows(&grad, group);
            let [queries, keys, values] = run_block(&inputs, block, group, true).backward(grad);
            grad_queries.push(queries);
            for (sum, part) in sums.iter().zip([keys, values]) {
                let mut seen = sum.narrow(2, block.keys.start as i64, block.keys.len() as i64);
                seen += &*Operand::new(part);
            }
        }
        let [keys, values] = sums.map(|sum| cast(wrap(sum), inputs[1].dtype()));
        [unfold(join(grad_queries, 2), seq), keys, values]
    };
    (out, Box::new(backward))
}

fn run_block(
    inputs: &[Tensor<4>; 3],
    block: &QueryBlock,
    group: usize,
    wants_gradients: bool,
) -> Graph {
    let [queries, keys, values] = inputs;
    // To libtorch, true means that a key is seen.
    let mask = block.blocked(group, &queries.device()).map(|blocked| {
        let seen = blocked.bool_not().try_into_primitive::<LibTorch>();
        seen.expect("a mask on libtorch").tensor
    });
    let inputs = [
        block.query_rows(queries, group),
        block.key_rows(keys),
        block.key_rows(values),
    ];
    Graph::run(inputs, wants_gradients, |[queries, keys, values]| {
        tch::Tensor::scaled_dot_product_attention(
            queries, keys, values, mask, 0.0, false, None, false,
        )
    })
}

/// A block's result and its log-sum-exp, on the CPU.
fn run_part(inputs: &[Tensor<4>; 3], block: &QueryBlock, group: usize) -> [Tensor<4>; 2] {
    let [queries, keys, values] = inputs;
    let queries = block.query_rows(queries, group);
    let mask = added_mask(block, &queries, group);
    let (out, log_sums) = tch::Tensor::internal_scaled_dot_product_flash_attention_for_cpu(
        &Operand::new(queries),
        &Operand::new(block.key_rows(keys)),
        &Operand::new(block.key_rows(values)),
        0.0,
        false,
        mask,
        None,
    );
    [wrap(out), wrap(log_sums.unsqueeze(3))]
}

/// What is added to the scores of a block's `queries`, if anything: minus infinity for a blocked key.
fn added_mask(block: &QueryBlock, queries: &Tensor<4>, group: usize) -> Option<tch::Tensor> {
    let [batch, _, rows, _] = queries.dims();
    let shape = [batch, 1, rows, block.keys.len()].map(|len| len as i64);
    let zeros = || tch::Tensor::zeros(shape, (kind(queries.dtype()), tch::Device::Cpu));
    let mut mask = None;
    for edge in block.edges() {
        let Some(blocked) = edge.blocked(group, &queries.device()) else {
            continue;
        };
        let blocked = blocked.try_into_primitive::<LibTorch>();
        let blocked = blocked.expect("a mask on libtorch").tensor;
        let first = edge.keys.start - block.keys.start;
        let mask = mask.get_or_insert_with(zeros);
        let mut columns = mask.narrow(3, first as i64, edge.keys.len() as i64);
        let _ = columns.masked_fill_(&blocked, f64::NEG_INFINITY);
    }
    mask
}

/// A computation in libtorch's graph. That refers to the memory of the inputs and the output, so
/// this holds a handle on each, and Burn writes into none of them.
struct Graph {
    out: Tensor<4>,
    root: tch::Tensor,
    leaves: [tch::Tensor; 3],
    _inputs: [Operand; 3],
}

impl Graph {
    fn run(
        inputs: [Tensor<4>; 3],
        wants_gradients: bool,
        forward: impl FnOnce(&[tch::Tensor; 3]) -> tch::Tensor,
    ) -> Self {
        let inputs = inputs.map(Operand::new);
        let leaves = inputs
            .each_ref()
            .map(|input| input.detach().set_requires_grad(wants_gradients));
        let root = tch::with_grad(|| forward(&leaves));
        Self {
            out: wrap(root.detach()),
            root,
            leaves,
            _inputs: inputs,
        }
    }

    fn backward(self, grad: Tensor<4>) -> [Tensor<4>; 3] {
        // tch starts a backward pass from ones, so the gradient goes in as a factor.
        let grad = Operand::new(grad);
        let weighted = tch::with_grad(|| &self.root * &*grad);
        let mut grads =
            tch::Tensor::run_backward(&[weighted], &self.leaves, false, false).into_iter();
        std::array::from_fn(|_| wrap(grads.next().expect("one for each leaf")))
    }
}
