//! From a decoder to a file, one tensor at a time.

use std::io;
use std::iter::once;
use std::path::Path;

use super::architecture::Architecture;
use super::types::{GgufType, file_bytes};
use super::write::{Listed, Metadata, write_aligned};
use super::{config, rope};
use crate::error::{Result, ensure, invalid};
use crate::files::Staged;
use crate::formats::change::Change;
use crate::kernels::cpu::convert;
use crate::model::{Decoder, Slot};
use crate::nn::{BlockSlot, Kind, Spec};
use crate::quant::{Format, RawTensor, gguf};
use crate::watcher::{Task, Watcher};

/// A file that has been planned, and has passed every check that needs no weights.
pub(crate) struct Export<'a> {
    decoder: &'a Decoder,
    pub(crate) metadata: Metadata,
    tensors: Vec<(Listed, Values)>,
    /// How many matrices are in f16, because their rows are not whole blocks.
    pub(crate) unquantized: usize,
}

/// Where a tensor's values come from.
enum Values {
    Weight(Spec<Slot>, Change),
    /// The first or the second half of a fused matrix.
    Half(Spec<Slot>, usize),
    Divisors(Vec<f64>),
}

impl<'a> Export<'a> {
    /// `model_type` is the family that has this decoder's settings.
    pub(crate) fn plan(decoder: &'a Decoder, model_type: &str, kind: GgufType) -> Result<Self> {
        let architecture = Architecture::of_family(model_type)
            .ok_or_else(|| invalid!("llama.cpp has no architecture for a {model_type} model"))?;
        let config = decoder.config();
        let mut metadata = config::describe(architecture, config)?;
        metadata.count("general.file_type", kind.file_type());
        metadata.count("general.quantization_version", 2);
        let mut tensors = Vec::new();
        for (name, divisors) in rope::describe(architecture, config, &mut metadata)? {
            let listed = Listed {
                name: name.to_owned(),
                shape: vec![divisors.len()],
                format: Format::F32,
            };
            tensors.push((listed, Values::Divisors(divisors)));
        }
        let mut weights = Vec::new();
        for spec in config.specs() {
            match spec.place {
                // llama.cpp has gate and up in one matrix only where queries, keys and values are too.
                Slot::Block(index, BlockSlot::GateUp) if !config.fused => {
                    for (half, part) in [BlockSlot::Gate, BlockSlot::Up].into_iter().enumerate() {
                        let mut own = spec.at(Slot::Block(index, part));
                        own.shape[0] /= 2;
                        weights.push((own, Values::Half(spec.clone(), half)));
                    }
                }
                _ => {
                    let change = architecture.change(config, &spec);
                    weights.push((spec.clone(), Values::Weight(spec, change)));
                }
            }
        }
        if config.tied && !architecture.can_tie {
            let head = weights[0].0.at(Slot::Head);
            weights.push((head.clone(), Values::Weight(head, Change::None)));
        }
        let mut unquantized = 0;
        for (spec, values) in weights {
            let is_head =
                spec.place == Slot::Head || (spec.place == Slot::Embedding && config.tied);
            let format = if spec.kind != Kind::Matrix {
                Format::F32
            } else if file_bytes(kind.format(), &spec.shape).is_none() {
                unquantized += 1;
                GgufType::F16.format()
            } else if is_head && kind == GgufType::Q4_0 {
                GgufType::Q8_0.format()
            } else {
                kind.format()
            };
            let (name, shape) = architecture.listed(&spec);
            tensors.push((
                Listed {
                    name,
                    shape,
                    format,
                },
                values,
            ));
        }
        Ok(Self {
            decoder,
            metadata,
            tensors,
            unquantized,
        })
    }

    /// Writes the file under a hidden name beside `path`.
    pub(crate) fn write<'p>(&self, path: &'p Path, watcher: &dyn Watcher) -> Result<Staged<'p>> {
        let listing = Vec::from_iter(self.tensors.iter().map(|(listed, _)| listed));
        let total = self.tensors.len() as u64;
        // The writer's errors are the system's, so one of ours is kept aside while it unwinds.
        let mut failure = None;
        let mut fail = |error| {
            failure = Some(error);
            io::Error::from(io::ErrorKind::Other)
        };
        let written = Staged::write(path, |file| {
            write_aligned(file, &self.metadata.header(&listing))?;
            for (done, (listed, values)) in (1..).zip(&self.tensors) {
                self.decoder.check_files().map_err(&mut fail)?;
                // Every run but the last fills whole units of the alignment.
                for run in self.runs(listed, values) {
                    let bytes = watcher.check().and_then(|()| encode(listed, run));
                    write_aligned(file, &bytes.map_err(&mut fail)?)?;
                }
                watcher.advance(Task::Export, done, total, &listed.name);
            }
            Ok(())
        });
        self.decoder.check_files()?;
        failure.map_or(written, Err)
    }

    /// A tensor's values as the file has them, in runs of whole rows.
    fn runs<'v>(
        &'v self,
        listed: &Listed,
        values: &'v Values,
    ) -> Box<dyn Iterator<Item = Vec<f32>> + 'v> {
        let cols = listed.shape.get(1).copied().unwrap_or(1);
        match values {
            Values::Weight(spec, change) => Box::new(
                self.decoder
                    .values_in_runs(spec)
                    .map(move |run| change.apply(run, cols)),
            ),
            Values::Half(spec, half) => {
                let len = spec.len() / 2;
                Box::new(once(
                    self.decoder.values(spec)[half * len..][..len].to_vec(),
                ))
            }
            Values::Divisors(all) => Box::new(once(all.iter().map(|&own| own as f32).collect())),
        }
    }
}

fn encode(listed: &Listed, values: Vec<f32>) -> Result<Vec<u8>> {
    let name = &listed.name;
    ensure!(
        values.iter().all(|value| value.is_finite()),
        "{name} holds an infinity or a NaN"
    );
    let mut bytes = Vec::new();
    let encoded = if listed.format == GgufType::Q8_0.format() {
        gguf::quantize_q8_0(&values, &mut bytes)
    } else if listed.format == GgufType::Q4_0.format() {
        gguf::quantize_q4_0(&values, &mut bytes)
    } else {
        let cols = *listed.shape.last().expect("it has an axis");
        let shape = vec![values.len() / cols, cols];
        let exact = RawTensor::from_f32(values, shape);
        convert::to_format(exact, listed.format).map(|tensor| bytes.extend(tensor.bytes()))
    };
    encoded.map_err(|error| invalid!("in {name}: {error}"))?;
    Ok(bytes)
}
