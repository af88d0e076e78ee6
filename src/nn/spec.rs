//! The tensors that a config calls for. One list serves random weights, loading, saving and
//! counting.

/// A place in a block that holds a linear layer or a norm.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum BlockSlot {
    AttentionNorm,
    Query,
    Key,
    Value,
    Qkv,
    QueryNorm,
    KeyNorm,
    Output,
    AttentionOutputNorm,
    FeedForwardNorm,
    Gate,
    Up,
    GateUp,
    Down,
    FeedForwardOutputNorm,
}

impl BlockSlot {
    pub(crate) fn is_inside_attention(self) -> bool {
        use BlockSlot::{Key, KeyNorm, Output, Qkv, Query, QueryNorm, Value};
        matches!(
            self,
            Query | Key | Value | Qkv | QueryNorm | KeyNorm | Output
        )
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Matrix,
    Bias,
    Gain,
}

/// One tensor, at a place of type `P`.
#[derive(Clone, Debug)]
pub(crate) struct Spec<P = BlockSlot> {
    pub(crate) place: P,
    pub(crate) kind: Kind,
    pub(crate) shape: Vec<usize>,
    /// What a new bias or gain is filled with.
    pub(crate) fill: f32,
}

impl<P: Copy> Spec<P> {
    /// The gain of a norm that multiplies by `offset + gain`.
    pub(crate) fn gain(place: P, size: usize, offset: f64) -> Self {
        Self {
            place,
            kind: Kind::Gain,
            shape: vec![size],
            fill: (1.0 - offset) as f32,
        }
    }

    /// An `[out, in]` matrix, and its bias if it has one.
    pub(crate) fn linear(place: P, shape: [usize; 2], bias: bool) -> Vec<Self> {
        let mut specs = vec![Self {
            place,
            kind: Kind::Matrix,
            shape: shape.to_vec(),
            fill: 0.0,
        }];
        if bias {
            specs.push(Self {
                place,
                kind: Kind::Bias,
                shape: vec![shape[0]],
                fill: 0.0,
            });
        }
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
