//! From a decoder to a file, one tensor at a time.

use std::io;
use std::path::Path;

use super::architecture::{self, Architecture};
use super::metadata::{Entry, Metadata};
use super::model::{
    END_TOKENS, MAX_TOKENS, MIN_P, REPEAT_PENALTY, STOP_STRINGS, TEMPERATURE, TOP_K, TOP_P,
};
use super::types::{GgufType, file_bytes};
use super::write::{Listed, header, write_aligned};
use super::{config, rope};
use crate::error::{Result, ensure, invalid};
use crate::files;
use crate::formats::GenerationFile;
use crate::formats::tensors::Change;
use crate::kernels::cpu::convert;
use crate::model::{Decoder, DecoderConfig, Slot};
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
        let mut export = Self {
            decoder,
            metadata: config::describe(architecture, config)?,
            tensors: Vec::new(),
            unquantized: 0,
        };
        export.metadata.count("general.file_type", kind.file_type());
        export.metadata.count("general.quantization_version", 2);
        for (name, divisors) in rope::describe(architecture, config, &mut export.metadata)? {
            let listed = Listed {
                name: name.to_owned(),
                shape: vec![divisors.len()],
                format: Format::F32,
            };
            export.tensors.push((listed, Values::Divisors(divisors)));
        }
        let mut specs = config.specs();
        if config.tied && !architecture.can_tie {
            specs.push(specs[0].at(Slot::Head));
        }
        for spec in specs {
            let listed = Listed {
                name: architecture::tensor_name(&spec),
                shape: spec.shape.clone(),
                format: export.choose_format(config, &spec, kind),
            };
            let change = architecture.change(config, &spec);
            export.tensors.push((listed, Values::Weight(spec, change)));
        }
        Ok(export)
    }

    fn choose_format(
        &mut self,
        config: &DecoderConfig,
        spec: &Spec<Slot>,
        kind: GgufType,
    ) -> Format {
        if spec.kind != Kind::Matrix {
            return Format::F32;
        }
        if file_bytes(kind.format(), &spec.shape).is_none() {
            self.unquantized += 1;
            return GgufType::F16.format();
        }
        let is_head = spec.place == Slot::Head || (spec.place == Slot::Embedding && config.tied);
        if is_head && kind == GgufType::Q4_0 {
            return GgufType::Q8_0.format();
        }
        kind.format()
    }

    /// The file appears whole or not at all.
    pub(crate) fn write(&self, path: &Path, watcher: &dyn Watcher) -> Result<()> {
        let listing = self.tensors.iter().map(|(listed, _)| listed);
        let total = self.tensors.len() as u64;
        // The writer's errors are the system's, so one of ours is kept aside while it unwinds.
        let mut failure = None;
        let written = files::write_with(path, |file| {
            write_aligned(file, &header(&self.metadata, listing))?;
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
        failure.map_or(written, Err)
    }

    fn bytes(&self, listed: &Listed, values: &Values) -> Result<Vec<u8>> {
        let name = &listed.name;
        let values = match values {
            Values::Weight(spec, change) => change.apply(self.decoder.values(spec), spec.shape[0]),
            Values::Divisors(divisors) => divisors.iter().map(|&value| value as f32).collect(),
        };
        ensure!(
            values.iter().all(|value| value.is_finite()),
            "{name} holds an infinity or a NaN"
        );
        encode(values, listed).map_err(|error| invalid!("in {name}: {error}"))
    }
}

fn encode(values: Vec<f32>, listed: &Listed) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    if listed.format == GgufType::Q8_0.format() {
        gguf::quantize_q8_0(&values, &mut bytes)?;
    } else if listed.format == GgufType::Q4_0.format() {
        gguf::quantize_q4_0(&values, &mut bytes)?;
    } else {
        let exact = RawTensor::from_f32(values, listed.shape.clone());
        bytes.extend(convert::to_format(exact, listed.format)?.bytes());
    }
    Ok(bytes)
}

/// The keys of the sampling defaults, and of `end_tokens`, whose first is the tokenizer's own.
pub(crate) fn describe_generation(
    generation: &GenerationFile,
    end_tokens: &[u32],
) -> Result<Metadata> {
    ensure!(
        end_tokens.len() <= END_TOKENS.len(),
        "GGUF has room for {} end tokens, but this model needs {end_tokens:?}; shorten eos_token_id in its \
         generation_config.json",
        END_TOKENS.len()
    );
    let mut metadata = Metadata::default();
    for (key, &id) in END_TOKENS.into_iter().zip(end_tokens) {
        metadata.set(key, Entry::U32(id));
    }
    if let Some(penalty) = generation.repeat_penalty {
        metadata.number(REPEAT_PENALTY, penalty);
    }
    if generation.sample {
        // llama.cpp's own defaults would apply where a key is left out.
        let top_k = generation.top_k.unwrap_or(0);
        metadata.number(TEMPERATURE, generation.temperature.unwrap_or(1.0));
        metadata.set(TOP_K, Entry::I32(top_k.try_into().unwrap_or(i32::MAX)));
        metadata.number(TOP_P, generation.top_p.unwrap_or(1.0));
        metadata.number(MIN_P, generation.min_p.unwrap_or(0.0));
    } else {
        metadata.number(TEMPERATURE, 0.0);
    }
    if !generation.stop.is_empty() {
        metadata.set(STOP_STRINGS, Entry::Texts(generation.stop.clone()));
    }
    if let Some(count) = generation.max_tokens {
        metadata.count(MAX_TOKENS, count);
    }
    Ok(metadata)
}
