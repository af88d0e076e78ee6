//! From a decoder to a file, one tensor at a time.

use std::io;
use std::path::Path;

use super::architecture::{self, Architecture};
use super::types::{GgufType, file_bytes};
use super::write::{Listed, Metadata, write_aligned};
use super::{config, rope};
use crate::error::{Result, ensure, invalid};
use crate::files::Staged;
use crate::formats::tensors::Change;
use crate::kernels::cpu::convert;
use crate::model::{Decoder, Slot};
use crate::nn::{Kind, Spec};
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
        let mut specs = config.specs();
        if config.tied && !architecture.can_tie {
            specs.push(specs[0].at(Slot::Head));
        }
        let mut unquantized = 0;
        for spec in specs {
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
            let listed = Listed {
                name: architecture::tensor_name(&spec),
                shape: spec.shape.clone(),
                format,
            };
            let change = architecture.change(config, &spec);
            tensors.push((listed, Values::Weight(spec, change)));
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
        let written = Staged::write(path, |file| {
            write_aligned(file, &self.metadata.header(&listing))?;
            for (done, (listed, values)) in (1..).zip(&self.tensors) {
                match watcher.check().and_then(|()| self.bytes(listed, values)) {
                    Ok(bytes) => write_aligned(file, &bytes)?,
                    Err(error) => {
                        failure = Some(error);
                        return Err(io::ErrorKind::Other.into());
                    }
                }
                watcher.advance(Task::Export, done, total, &listed.name);
            }
            Ok(())
        });
        self.decoder.check_files()?;
        failure.map_or(written, Err)
    }

    fn bytes(&self, listed: &Listed, values: &Values) -> Result<Vec<u8>> {
        let name = &listed.name;
        self.decoder.check_files()?;
        let values = match values {
            Values::Weight(spec, change) => change.apply(self.decoder.values(spec), spec.shape[0]),
            Values::Divisors(divisors) => divisors.iter().map(|&value| value as f32).collect(),
        };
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
            let exact = RawTensor::from_f32(values, listed.shape.clone());
            convert::to_format(exact, listed.format).map(|tensor| bytes.extend(tensor.bytes()))
        };
        encoded.map_err(|error| invalid!("in {name}: {error}"))?;
        Ok(bytes)
    }
}
