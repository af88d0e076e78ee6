//! The records of a file, which are tokenized on all threads and then added in order.

use std::mem::take;

use rayon::prelude::*;

use super::Builder;
use crate::data::read::{DataFile, stop_if};
use crate::data::records::{Content, Record};
use crate::error::{Error, Result, diagnostic};

/// The most records, and bytes of their text, that wait for each thread.
const WAITING: (usize, usize) = (128, 1 << 17);

impl Builder<'_> {
    /// `index` is that of the file among the data's.
    pub(super) fn add_rows(
        &mut self,
        file: DataFile,
        index: usize,
        one_of_many: bool,
        progress: &dyn Fn(u64) -> Result<()>,
    ) -> Result<()> {
        let (path, unit) = (file.path, file.format.unit());
        let of_file = if one_of_many {
            format!(" of {}", path.display())
        } else {
            String::new()
        };
        // Returns whether the corpus is full.
        let mut add = |rows: Vec<(Record, u64)>| -> Result<bool> {
            let all: Vec<_> = rows
                .par_iter()
                .map(|(record, _)| self.encode(record))
                .collect();
            for ((record, place), encoded) in rows.iter().zip(all) {
                if self.spans.len() >= self.config.limit {
                    break;
                }
                self.survey(record, &|| format!("{unit} {place}{of_file}"))
                    .and_then(|()| self.add_encoded(record, encoded?, Some((index, *place))))
                    .map_err(|error| match error {
                        Error::Invalid(message) => {
                            Error::file(path, diagnostic!("{unit} {place}: {}"; message))
                        }
                        other => other,
                    })?;
            }
            Ok(self.spans.len() >= self.config.limit)
        };

        let threads = rayon::current_num_threads();
        let (mut waiting, mut bytes) = (Vec::new(), 0);
        let read = file.read_records(&mut |record, place, read| {
            progress(read)?;
            bytes += text_len(&record);
            waiting.push((record, place));
            if waiting.len() < threads * WAITING.0 && bytes < threads * WAITING.1 {
                return Ok(stop_if(false));
            }
            bytes = 0;
            add(take(&mut waiting)).map(stop_if)
        });
        if matches!(read, Err(Error::Interrupted)) {
            return read;
        }
        // The records before a damaged one may have a fault of their own, or be all that is wanted.
        let may_fill = !waiting.is_empty();
        if may_fill && add(waiting)? {
            Ok(())
        } else {
            read
        }
    }
}

fn text_len(record: &Record) -> usize {
    match &record.content {
        Content::Text(text) => text.len(),
        _ => record
            .messages()
            .iter()
            .map(|turn| turn.content.len())
            .sum(),
    }
}
