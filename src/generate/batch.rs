//! The generation loop. Prompts are padded on the left, so that every row's next token goes in the
//! same column.

use super::sampler::{Sample, Sampler};
use super::throughput::Throughput;
use super::writer::Writer;
use super::{Completion, FinishReason, GenerateConfig};
use crate::device::free_memory;
use crate::error::{Error, Result, ensure, size};
use crate::model::{Decoder, DecoderCache, PREFILL_CHUNK};
use crate::nn::TokenLayout;
use crate::ops::AttentionMask;
use crate::pretrained::Pretrained;
use crate::rope::{Positions, RopeScaling};
use crate::text::TextStream;
use crate::watcher::Watcher;

/// Room for this many new tokens is made at the start. After that the cache doubles as it must.
const ROOM: usize = 256;

/// What a single sequence leaves for the next request that starts the same way.
#[derive(Debug, Default)]
pub(crate) struct PrefixCache {
    cache: DecoderCache,
    tokens: Vec<u32>,
    /// Which frequencies the cached keys were turned with.
    regime: usize,
}

struct Sequence<'a> {
    index: usize,
    /// The prompt, then the answer so far.
    tokens: Vec<u32>,
    padding: usize,
    /// The prompt and the longest answer together.
    planned: usize,
    sampler: Sampler,
    writer: Writer<'a>,
}

impl Sequence<'_> {
    /// The length that sets the frequencies: the planned one, once the row has outgrown the usual
    /// frequencies.
    fn rope_length(&self, scaling: &RopeScaling) -> usize {
        if scaling
            .threshold()
            .is_some_and(|limit| self.tokens.len() > limit)
        {
            self.planned
        } else {
            0
        }
    }
}

pub(crate) fn run(
    model: &Pretrained,
    prompts: &[Vec<u32>],
    config: &GenerateConfig,
    prefix: &mut PrefixCache,
    on_text: &mut dyn FnMut(usize, &str),
    watcher: &dyn Watcher,
) -> Result<Vec<Completion>> {
    config.check()?;
    ensure!(
        prompts.iter().all(|prompt| !prompt.is_empty()),
        "the prompt is empty"
    );
    prompts
        .iter()
        .try_for_each(|prompt| model.check_tokens(prompt))?;
    let mut answers: Vec<Completion> = prompts.iter().map(|prompt| unanswered(prompt)).collect();
    if prompts.is_empty() || config.max_tokens == 0 {
        return Ok(answers);
    }
    let longest = prompts.iter().map(Vec::len).max().unwrap_or(0);
    check_memory(
        model,
        prompts.len() * longest.saturating_sub(prefix.tokens.len()),
    )?;
    let chat_ending = model.tokenizer.prompt_ending();
    let mut rows = Vec::new();
    for (index, prompt) in prompts.iter().enumerate() {
        rows.push(Sequence {
            index,
            tokens: prompt.clone(),
            padding: longest - prompt.len(),
            planned: prompt.len().saturating_add(config.max_tokens),
            sampler: Sampler::new(config, prompt)?,
            writer: Writer::new(
                text_stream(model, prompt, chat_ending.as_deref())?,
                &config.stop,
            ),
        });
    }

    let decoder = model.decoder.for_inference();
    let vocab = decoder.config().vocab_size;
    let scaling = model.decoder.config().attention.rope_config().scaling;
    let regimes = |rows: &[Sequence]| {
        rows.iter()
            .map(|row| scaling.regime(row.rope_length(&scaling)))
            .collect::<Vec<_>>()
    };
    let PrefixCache {
        mut cache,
        tokens: cached,
        regime,
    } = std::mem::take(prefix);
    let mut cached_regimes = vec![regime];
    cache.truncate(
        cached
            .iter()
            .zip(&prompts[0])
            .take_while(|(a, b)| a == b)
            .count()
            .min(longest - 1),
    );

    let mut throughput = Throughput::start();
    let mut warned = false;
    while !rows.is_empty() {
        if cached_regimes != regimes(&rows) {
            cache.truncate(0);
            cached_regimes = regimes(&rows);
        }
        if cache.is_empty() {
            cache.reserve(rows[0].padding + rows[0].tokens.len() + config.max_tokens.min(ROOM));
        }
        if !warned {
            let length = rows.iter().map(|row| row.tokens.len()).max().unwrap_or(0);
            warned = model.warn_if_past(length, watcher);
        }
        let fed: usize = rows
            .iter()
            .map(|row| row.tokens.len() - cache.len().saturating_sub(row.padding))
            .sum();
        let logits = feed(&decoder, &rows, &scaling, &mut cache, watcher)?;
        throughput.record_pass(fed, rows.len());

        let mut going = Vec::new();
        for (place, row) in rows.iter_mut().enumerate() {
            let answer = &mut answers[row.index];
            let logits = logits.as_ref().map(|all| &all[place * vocab..][..vocab]);
            match advance(model, config, row, answer, logits)? {
                Some(reason) => {
                    answer.finish_reason = if row.writer.close()? {
                        FinishReason::Stop
                    } else {
                        reason
                    };
                    answer.text.clone_from(&row.writer.text);
                }
                None => going.push(place),
            }
            match row.writer.take() {
                "" => {}
                piece => on_text(row.index, piece),
            }
        }
        if going.is_empty() && prompts.len() == 1 {
            *prefix = PrefixCache {
                tokens: rows[0].tokens[..cache.len()].to_vec(),
                cache,
                regime: cached_regimes[0],
            };
            break;
        }
        if going.len() < rows.len() {
            rows = rows
                .into_iter()
                .enumerate()
                .filter(|(place, _)| going.contains(place))
                .map(|(_, row)| row)
                .collect();
            cached_regimes = going.iter().map(|&place| cached_regimes[place]).collect();
            if !going.is_empty() {
                cache.keep_rows(&going);
            }
        }
    }
    for answer in &mut answers {
        answer.prefill_tokens_per_second = throughput.prefill();
        answer.decode_tokens_per_second = throughput.decode();
    }
    Ok(answers)
}

/// An answer in a chat is a text of its own. Any other goes on from the prompt's text.
fn text_stream<'a>(
    model: &'a Pretrained,
    prompt: &[u32],
    chat_ending: Option<&[u32]>,
) -> Result<TextStream<'a>> {
    let tokenizer = &model.tokenizer;
    let is_chat = chat_ending.is_some_and(|ending| prompt.ends_with(ending));
    let has_text = prompt.iter().any(|&id| tokenizer.marker(id).is_none());
    if is_chat || !has_text {
        return Ok(TextStream::new(tokenizer));
    }
    TextStream::continuing(tokenizer)
}

fn unanswered(prompt: &[u32]) -> Completion {
    Completion {
        text: String::new(),
        prompt_tokens: prompt.to_vec(),
        tokens: Vec::new(),
        logprobs: Vec::new(),
        finish_reason: FinishReason::Length,
        prefill_tokens_per_second: 0.0,
        decode_tokens_per_second: 0.0,
    }
}

fn check_memory(model: &Pretrained, tokens: usize) -> Result<()> {
    let mut needed = (tokens * model.decoder.config().cache_bytes_per_token()) as u64;
    if model.decoder.computes_in_16_bits() {
        needed /= 2;
    }
    // Asking the system takes a moment, which a short prompt need not spend.
    if needed > 1 << 28
        && let Some(free) = free_memory(&model.decoder.device()).filter(|&free| needed > free)
    {
        let needed = size(needed);
        let free = size(free);
        return Err(Error::Device(format!(
            "{tokens} prompt tokens need a cache of {needed}, but {free} is free"
        )));
    }
    Ok(())
}

/// Runs the columns that the cache lacks. Returns each row's next logits, or nothing if
/// interrupted.
fn feed(
    decoder: &Decoder,
    rows: &[Sequence],
    scaling: &RopeScaling,
    cache: &mut DecoderCache,
    watcher: &dyn Watcher,
) -> Result<Option<Vec<f32>>> {
    let end = rows[0].padding + rows[0].tokens.len();
    let mask = AttentionMask::left_padded(&Vec::from_iter(rows.iter().map(|row| row.padding)));
    while !watcher.interrupted() {
        let columns = cache.len()..end.min(cache.len() + PREFILL_CHUNK.div_ceil(rows.len()));
        // Padding repeats the row's first token at position 0. No real token sees it.
        let places = |row: &Sequence| {
            columns
                .clone()
                .map(|column| column.saturating_sub(row.padding))
                .collect::<Vec<_>>()
        };
        let tokens: Vec<Vec<u32>> = rows
            .iter()
            .map(|row| places(row).iter().map(|&at| row.tokens[at]).collect())
            .collect();
        let positions = Positions::per_token(rows.iter().map(places).collect())
            .with_lengths(rows.iter().map(|row| row.rope_length(scaling)).collect());
        let layout = TokenLayout::default()
            .with_positions(positions)
            .with_mask(mask.clone());
        let hidden = decoder.run_blocks_for_last_tokens((&tokens).into(), &layout, Some(cache))?;
        if columns.end == end {
            return Ok(Some(decoder.logits_on_host(hidden)));
        }
    }
    Ok(None)
}

/// Adds one token to a row. Returns why the row ends, if it does.
fn advance(
    model: &Pretrained,
    config: &GenerateConfig,
    row: &mut Sequence,
    answer: &mut Completion,
    logits: Option<&[f32]>,
) -> Result<Option<FinishReason>> {
    let Some(logits) = logits else {
        return Ok(Some(FinishReason::Interrupted));
    };
    let Sample { token, log_prob } = row.sampler.sample(logits)?;
    row.tokens.push(token);
    answer.tokens.push(token);
    answer.logprobs.push(log_prob);
    if (!config.ignore_eos && model.generation.end_tokens.contains(&token))
        || row.writer.push(token)?
    {
        return Ok(Some(FinishReason::Stop));
    }
    Ok((answer.tokens.len() == config.max_tokens).then_some(FinishReason::Length))
}
