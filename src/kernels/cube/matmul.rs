//! Many tokens go through Burn's autotuned matmul. A few go through ours, which reads each weight
//! in the format that it is stored in.

use burn::backend::{TensorMetadata, calculate_matmul_output};
use burn::tensor::{DType, Tensor};
use burn_cubecl::cubecl;
use burn_cubecl::kernel::matmul::{self, MatmulStrategy};
use burn_cubecl::ops::numeric::empty_device_contiguous_dtype;
use cubecl::prelude::*;

use super::Cube;
use super::bridge::{Buffer, strided};
use super::formats::{Quad, float_format, read_quad};
use super::units::{UNITS, cube_dim, cubes};
use crate::device::is_gpu;
use crate::kernels::fused::{Matmuls, Shard, Types};
use crate::quant::Format;

/// The rows of a weight that one cube multiplies, and the units that share each of them.
const ROWS: usize = 8;
const LANES: usize = UNITS / ROWS;
/// The tokens that share each weight that a unit has read, unless there is only one.
const TILE: usize = 4;
/// WebGPU promises a kernel eight buffers: the input, the sizes, and two for each weight.
const WEIGHTS_PER_LAUNCH: usize = 3;

pub(super) fn matmul<const D: usize>(
    left: Tensor<D>,
    right: Tensor<D>,
    output: DType,
) -> Tensor<D> {
    // Trying every kernel takes a software adapter minutes, and wins nothing there.
    let strategy = if is_gpu(&left.device()) {
        MatmulStrategy::Autotune
    } else {
        MatmulStrategy::Cube
    };
    let [left, right] = [left, right].map(strided);
    let shape = calculate_matmul_output(&left.shape(), &right.shape()).expect("the shapes agree");
    let out =
        empty_device_contiguous_dtype(left.client.clone(), left.device.clone(), shape, output);
    match matmul::matmul(left, right, Some(out), strategy, output) {
        Ok(out) => Buffer(out).into_tensor(),
        Err(error) => panic!("the device failed: {error}"),
    }
}

/// One weight of a launch, and its result.
#[derive(CubeLaunch, CubeType)]
struct Projection<O: Float> {
    words: Box<[u32]>,
    out: Box<[O]>,
    rows: usize,
    /// Its first block of [`ROWS`], counted through all the weights.
    first_block: usize,
    #[cube(comptime)]
    format: Format,
}

/// One cube for each tile of tokens and each block of rows. A block's tiles are neighbours, so that its
/// weights come from memory once.
#[cube(launch)]
fn project_rows<X: Float, O: Float>(
    x: &[Quad<X>],
    projections: &mut Sequence<Projection<O>>,
    tokens: usize,
    quads: usize,
    #[comptime] tile: usize,
    #[define(X, O)] _elements: [ElemType; 2],
) {
    let tiles = tokens.div_ceil(tile);
    let first_token = CUBE_POS % tiles * tile;
    let block = CUBE_POS / tiles;
    let unit = UNIT_POS as usize;
    let mut sums = Shared::<[f32]>::new_slice(comptime!(tile * UNITS));
    #[unroll]
    for index in 0..projections.len() {
        let projection = projections.index(index);
        // Neighbouring units read neighbouring words: along a float row, and across a strip.
        let in_strips = comptime!(matches!(projection.format, Format::Blocks(_)));
        let place = if in_strips { unit % ROWS } else { unit / LANES };
        let lane = if in_strips { unit / ROWS } else { unit % LANES };
        if block >= projection.first_block {
            let row = (block - projection.first_block) * ROWS + place;
            if row < projection.rows {
                let mut own = Array::<f32>::new(tile);
                #[unroll]
                for offset in 0..tile {
                    own[offset] = 0.0f32;
                }
                for quad in range_stepped(lane, quads, LANES) {
                    let weights = read_quad(&projection.words, row, quad, quads, projection.format);
                    #[unroll]
                    for offset in 0..tile {
                        let token = min(first_token + offset, tokens - 1);
                        own[offset] += weights.dot(Quad::<f32>::cast_from(x[token * quads + quad]));
                    }
                }
                #[unroll]
                for offset in 0..tile {
                    sums[offset * UNITS + place * LANES + lane] = own[offset];
                }
            }
        }
    }
    sync_cube();
    let token = first_token + unit / ROWS;
    #[unroll]
    for index in 0..projections.len() {
        let projection = projections.index_mut(index);
        if unit < tile * ROWS && token < tokens && block >= projection.first_block {
            let row = (block - projection.first_block) * ROWS + unit % ROWS;
            if row < projection.rows {
                let mut sum = 0.0f32;
                #[unroll]
                for lane in 0..LANES {
                    sum += sums[unit * LANES + lane];
                }
                projection.out[token * projection.rows + row] = O::cast_from(sum);
            }
        }
    }
}

impl Matmuls for Cube {
    /// More than an engine decodes at once by default. Burn's matmul would need a widened copy of each weight.
    fn few_tokens(&self) -> usize {
        32
    }

    /// It multiplies in f32, since reading the weights is all that takes time. `None` if rows are not
    /// whole quads.
    fn project_few(&self, x: &Tensor<2>, shards: &[Shard], types: Types) -> Option<Vec<Tensor<2>>> {
        let [tokens, cols] = x.dims();
        if !cols.is_multiple_of(4) {
            return None;
        }
        let x = Buffer::new(x.clone());
        let tile = if tokens == 1 { 1 } else { TILE };
        let mut outputs = Vec::new();
        for shards in shards.chunks(WEIGHTS_PER_LAUNCH) {
            let mut projections = SequenceArg::new();
            let mut blocks = 0;
            for shard in shards {
                let [rows, _] = shard.shape();
                let (data, format) = match shard {
                    Shard::Dense(tensor) => (tensor, float_format(tensor.dtype())?),
                    Shard::Stored(stored) => (&stored.data, stored.source.format),
                };
                let words = Buffer::new(data.clone()).words();
                let out = x.empty([tokens, rows], types.output);
                projections.push(ProjectionLaunch::new(
                    words,
                    out.arg(),
                    rows,
                    blocks,
                    format,
                ));
                blocks += rows.div_ceil(ROWS);
                outputs.push(out);
            }
            project_rows::launch(
                x.client(),
                cubes(&x, tokens.div_ceil(tile) * blocks),
                cube_dim(),
                x.arg(),
                projections,
                tokens,
                cols / 4,
                tile,
                [x.element(), outputs[0].element()],
            );
        }
        Some(outputs.into_iter().map(Buffer::into_tensor).collect())
    }

    fn matmul(&self, left: Tensor<2>, right: Tensor<2>, output: DType) -> Tensor<2> {
        matmul(left, right, output)
    }

    fn sum_type(&self, _compute: DType) -> DType {
        DType::F32
    }

    fn matmul_add(&self, sum: Tensor<2>, left: Tensor<2>, right: Tensor<2>) -> Tensor<2> {
        let term = matmul(left, right, sum.dtype());
        sum + term
    }
}
