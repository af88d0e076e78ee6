//! The tensors that a config calls for. One list serves random weights, loading, saving and
//! counting.

/// A place in a block that holds a layer, or a tensor by itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum BlockSlot {
    /// The norm before the mixer, whichever that is.
    AttentionNorm,

    Query,
    Key,
    Value,
    Qkv,
    QueryNorm,
    KeyNorm,
    Output,

    ConvInput,
    Conv,
    ConvOutput,

    DeltaQkv,
    DeltaGate,
    DeltaBeta,
    DeltaStep,
    DeltaConv,
    DeltaLogRate,
    DeltaStepBias,
    DeltaNorm,
    DeltaOutput,

    AttentionOutputNorm,
    FeedForwardNorm,
    Gate,
    Up,
    GateUp,
    Down,
    FeedForwardOutputNorm,

    EmbeddingGate,
    EmbeddingOutput,
    EmbeddingNorm,
    OutputScale,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Matrix,
    /// A convolution's weights, `[channels, 1, taps]`.
    Filter,
    Bias,
    Gain,
    /// Values that belong to no layer.
    Vector,
}

/// One tensor, at a place of type `P`.
#[derive(Clone, Debug)]
pub(crate) struct Spec<P = BlockSlot> {
    pub(crate) place: P,
    pub(crate) kind: Kind,
    pub(crate) shape: Vec<usize>,
    /// What a new tensor with one axis is filled with.
    pub(crate) fill: f32,
}

impl<P: Copy> Spec<P> {
    pub(crate) fn new(place: P, kind: Kind, shape: &[usize], fill: f32) -> Self {
        Self {
            place,
            kind,
            shape: shape.to_vec(),
            fill,
        }
    }

    /// The gain of a norm that multiplies by `offset + gain`.
    pub(crate) fn gain(place: P, size: usize, offset: f64) -> Self {
        Self::new(place, Kind::Gain, &[size], (1.0 - offset) as f32)
    }

    /// An `[out, in]` matrix, and its bias if it has one.
    pub(crate) fn linear(place: P, shape: [usize; 2], bias: bool) -> Vec<Self> {
        let mut specs = vec![Self::new(place, Kind::Matrix, &shape, 0.0)];
        specs.extend(bias.then(|| Self::new(place, Kind::Bias, &shape[..1], 0.0)));
        specs
    }

    /// The same tensor under another name.
    pub(crate) fn at<Q>(&self, place: Q) -> Spec<Q> {
        Spec {
            place,
            kind: self.kind,
            shape: self.shape.clone(),
            fill: self.fill,
        }
    }

    pub(crate) fn len(&self) -> usize {
        self.shape.iter().product()
    }
}
