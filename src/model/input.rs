//! The forms in which a decoder takes its input and its targets.

use burn::tensor::{Int, Tensor};

use crate::error::{Error, Result, diagnostic, ensure, invalid};
use crate::nn::check_input;
use crate::ops::{self, TokenMatrix};

/// A batch for a [`Decoder`](crate::Decoder). Its methods take any of these:
///
/// - rows of token ids, such as `&[[5, 17, 42]]` or a `&Vec<Vec<u32>>`;
/// - a `Tensor<2, Int>` of ids, `[batch, seq]`;
/// - a `Tensor<3>` of embeddings, `[batch, seq, width]`, which take the place of
///   [`embed`](crate::Decoder::embed)'s.
#[derive(Clone, Debug)]
pub struct Input(InputForm);

#[derive(Clone, Debug)]
enum InputForm {
    Ids(Ids),
    Embeddings(Box<Tensor<3>>),
}

/// For each position of a batch, the token that should follow it, if it is to be scored. Either of:
///
/// - rows of `Option<u32>`, such as `&[[None, Some(42), Some(7)]]`;
/// - a `Tensor<2, Int>`, `[batch, seq]`, in which a negative number such as -100 means no target.
#[derive(Clone, Debug)]
pub struct Targets(pub(super) Ids);

/// `[batch, seq]` numbers, where a negative one is no token.
#[derive(Clone, Debug)]
pub(super) enum Ids {
    Rows(Vec<Vec<i64>>),
    Tensor(Box<Tensor<2, Int>>),
}

impl Ids {
    pub(super) fn shape(&self) -> Result<[usize; 2]> {
        match self {
            Self::Tensor(tensor) => Ok(tensor.dims()),
            Self::Rows(rows) => {
                let seq = rows.first().map_or(0, Vec::len);
                ensure!(
                    rows.iter().all(|row| row.len() == seq),
                    "the rows of a batch must be padded to one length"
                );
                Ok([rows.len(), seq])
            }
        }
    }

    /// The rows, end to end.
    pub(super) fn into_flat(self) -> Result<Vec<i64>> {
        match self {
            Self::Rows(rows) => Ok(rows.concat()),
            Self::Tensor(tensor) => {
                let ids = tensor.try_into_vec_as::<i64>();
                ids.map_err(|error| {
                    Error::Device(diagnostic!("the token ids cannot be read: {error}"))
                })
            }
        }
    }
}

/// Refuses an id outside a vocabulary of `size`.
pub(crate) fn checked_id(id: i64, size: usize) -> Result<u32> {
    let inside = u32::try_from(id).ok().filter(|&id| (id as usize) < size);
    inside.ok_or_else(|| invalid!("token id {id} is outside the model's vocabulary of {size}"))
}

impl Input {
    /// `[batch, seq]`.
    pub(crate) fn shape(&self) -> Result<[usize; 2]> {
        let shape = match &self.0 {
            InputForm::Ids(ids) => ids.shape()?,
            InputForm::Embeddings(x) => [x.dims()[0], x.dims()[1]],
        };
        ensure!(!shape.contains(&0), "the model needs at least one token");
        Ok(shape)
    }

    /// `[tokens, width]`: the rows of `embedding` for these ids times `scale`, or the given embeddings.
    /// The ids come with it, if there are any.
    pub(super) fn embedded(
        self,
        embedding: &TokenMatrix,
        scale: Option<f64>,
    ) -> Result<(Tensor<2>, Vec<u32>)> {
        let [vocab_size, width] = embedding.weight.shape();
        match self.0 {
            InputForm::Embeddings(x) => {
                check_input(&x, width, &embedding.weight.device())?;
                Ok((ops::to_f32(*x).flatten(0, 1), Vec::new()))
            }
            InputForm::Ids(ids) => {
                let mut checked = Vec::new();
                for id in ids.into_flat()? {
                    checked.push(checked_id(id, vocab_size)?);
                }
                let x = ops::scale(embedding.embed(&checked), scale.unwrap_or(1.0) as f32);
                Ok((x, checked))
            }
        }
    }
}

impl From<Tensor<2, Int>> for Input {
    fn from(ids: Tensor<2, Int>) -> Self {
        Self(InputForm::Ids(Ids::Tensor(Box::new(ids))))
    }
}

impl From<Tensor<3>> for Input {
    fn from(embeddings: Tensor<3>) -> Self {
        Self(InputForm::Embeddings(Box::new(embeddings)))
    }
}

impl<Row: AsRef<[u32]>> From<&[Row]> for Input {
    fn from(rows: &[Row]) -> Self {
        let widen = |row: &Row| row.as_ref().iter().copied().map(i64::from).collect();
        Self(InputForm::Ids(Ids::Rows(rows.iter().map(widen).collect())))
    }
}

impl<Row: AsRef<[u32]>, const BATCH: usize> From<&[Row; BATCH]> for Input {
    fn from(rows: &[Row; BATCH]) -> Self {
        rows.as_slice().into()
    }
}

impl<Row: AsRef<[u32]>> From<&Vec<Row>> for Input {
    fn from(rows: &Vec<Row>) -> Self {
        rows.as_slice().into()
    }
}

impl From<Tensor<2, Int>> for Targets {
    fn from(ids: Tensor<2, Int>) -> Self {
        Self(Ids::Tensor(Box::new(ids)))
    }
}

impl<Row: AsRef<[Option<u32>]>> From<&[Row]> for Targets {
    fn from(rows: &[Row]) -> Self {
        let widen = |row: &Row| {
            row.as_ref()
                .iter()
                .map(|id| id.map_or(-1, i64::from))
                .collect()
        };
        Self(Ids::Rows(rows.iter().map(widen).collect()))
    }
}

impl<Row: AsRef<[Option<u32>]>, const BATCH: usize> From<&[Row; BATCH]> for Targets {
    fn from(rows: &[Row; BATCH]) -> Self {
        rows.as_slice().into()
    }
}

impl<Row: AsRef<[Option<u32>]>> From<&Vec<Row>> for Targets {
    fn from(rows: &Vec<Row>) -> Self {
        rows.as_slice().into()
    }
}
