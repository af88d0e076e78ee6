//! What a file's name says about its content: its format, and whether it is compressed as a whole,
//! as `train.jsonl.gz` is.

use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use flate2::bufread::MultiGzDecoder;

use crate::error::{At, Error, Result};
use crate::files;

pub(super) const EXTENSIONS: [&str; 10] = [
    "txt", "text", "md", "json", "jsonl", "ndjson", "csv", "tsv", "parquet", "xlsx",
];
/// The names of files that describe a data set or the code that made it.
const DESCRIPTIONS: [&str; 15] = [
    "readme",
    "notes",
    "license",
    "licence",
    "copying",
    "notice",
    "changelog",
    "citation",
    "datasheet",
    "requirements",
    "config",
    "croissant",
    "dataset_dict",
    "dataset_info",
    "dataset_infos",
];

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Format {
    Text,
    Json,
    Csv,
    Parquet,
    Workbook,
}

impl Format {
    pub(crate) fn is_binary(self) -> bool {
        matches!(self, Self::Parquet | Self::Workbook)
    }

    /// What a record's place in such a file is called.
    pub(crate) fn unit(self) -> &'static str {
        if self.is_binary() { "row" } else { "line" }
    }
}

fn lowercase(part: Option<&std::ffi::OsStr>) -> String {
    part.unwrap_or_default().to_string_lossy().to_lowercase()
}

/// In lower case, and without that of a compression.
pub(crate) fn extension(file: &Path) -> String {
    lowercase(unpacked_name(file).extension())
}

pub(super) fn has_data_ending(file: &Path) -> bool {
    EXTENSIONS.contains(&&*extension(file)) && format_of(file).is_ok()
}

/// Whether this is a text or a JSON file with a name such as `LICENSE` or `README_zh`.
pub(super) fn describes_data(file: &Path) -> bool {
    let name = lowercase(file.file_stem());
    let is_text = is_plain_text(file);
    (is_text && name.starts_with("readme"))
        || ((is_text || extension(file) == "json") && DESCRIPTIONS.contains(&&*name))
}

pub(super) fn is_plain_text(file: &Path) -> bool {
    matches!(format_of(file), Ok(Format::Text))
}

pub(crate) fn format_of(path: &Path) -> Result<Format> {
    match extension(path).as_str() {
        "json" | "jsonl" | "ndjson" => Ok(Format::Json),
        "csv" | "tsv" => Ok(Format::Csv),
        "parquet" if !is_compressed(path) => Ok(Format::Parquet),
        "xlsx" | "xlsm" if !is_compressed(path) => Ok(Format::Workbook),
        "parquet" | "xlsx" | "xlsm" | "tar" | "tgz" | "gz" | "zst" | "zip" | "bz2" | "xz" => {
            let message = "this file is compressed in a way that is not read; unpack it first";
            Err(Error::file(path, message))
        }
        kind @ ("xls" | "xlsb" | "ods" | "numbers") => Err(Error::file(
            path,
            format!("{kind} files are not supported; save it as .xlsx or as CSV"),
        )),
        kind @ ("arrow" | "pdf" | "docx" | "epub") => Err(Error::file(
            path,
            format!(
                "{kind} files are not supported; export it as JSON Lines, CSV, Parquet or plain text"
            ),
        )),
        _ => Ok(Format::Text),
    }
}

pub(super) fn is_compressed(file: &Path) -> bool {
    ["gz", "gzip", "zst", "zstd"].contains(&&*lowercase(file.extension()))
}

/// The name that the file would have once it is unpacked.
pub(super) fn unpacked_name(file: &Path) -> PathBuf {
    if is_compressed(file) {
        file.with_extension("")
    } else {
        file.to_owned()
    }
}

/// The file's content, which is unpacked as it is read.
pub(crate) fn open_unpacked(path: &Path) -> Result<Box<dyn Read>> {
    let mut file = BufReader::new(File::open(path).at(path)?);
    if !is_compressed(path) {
        return Ok(Box::new(file));
    }
    files::refuse_lfs_pointer(path, file.fill_buf().at(path)?)?;
    Ok(match &*lowercase(path.extension()) {
        "gz" | "gzip" => Box::new(MultiGzDecoder::new(file)),
        _ => Box::new(zstd::Decoder::with_buffer(file).at(path)?),
    })
}
