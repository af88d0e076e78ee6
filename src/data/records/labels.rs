//! Telling a sheet of labelled texts from a corpus. Both have a column called `text`.

use super::record::Record;
use crate::data::find::splits::words;
use crate::error::{Result, Setting, invalid};
use crate::json::Fields;

/// The words of columns that only number the rows.
const NUMBERING: &str = "id ids idx index uid uuid guid unnamed column row number";
/// The words of columns that say where a text is from, or how long it is.
const PROVENANCE: &str = "hash sha version split url uri link source src origin dump subset dataset set file \
    filename filepath path name book chapter page doc document license licence date time timestamp year at \
    created added updated meta metadata attributes count num n of length len size token tokens word words chars";
/// Alone beside a text, one of these may be what to learn. Among other columns, it describes a corpus.
const DESCRIPTIVE: [&str; 6] = [
    "title",
    "author",
    "domain",
    "lang",
    "language",
    "language_score",
];

/// Refuses a record of `text` alone whose row has what may be the answer to that text.
pub(super) fn refuse_unread(record: &Record, row: &Fields) -> Result<()> {
    if record.keys != ["text"] {
        return Ok(());
    }
    let is_made_of = |key: &str, lists: &[&str]| {
        let known = || lists.iter().flat_map(|list| list.split_whitespace());
        words(key).iter().all(|word| known().any(|own| own == word))
    };
    let companions = record.unused.iter();
    let companions = companions
        .filter(|key| !is_made_of(key, &[NUMBERING]))
        .count();
    let may_be_label = |key: &&String| {
        let describes = companions > 1 && DESCRIPTIVE.contains(&key.as_str());
        let is_metadata = describes || is_made_of(key, &[NUMBERING, PROVENANCE]);
        !is_metadata && row.get(key).is_some()
    };
    match record.unused.iter().find(may_be_label) {
        Some(key) => Err(invalid!(
            "beside \"text\" there is the column {key:?}, which may be what to learn; set {} to \
             prompt=text,completion={key} to learn that, or to text=text to learn the texts themselves"; Setting::Columns
        )),
        None => Ok(()),
    }
}
