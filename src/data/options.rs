//! How data files are read.

use std::io::{self, Read};

use serde::{Deserialize, Serialize};

use crate::files::{Encoding, TextReader};
use crate::text::RecordFormat;

/// What a data file does not say about itself.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct DataOptions {
    /// The encoding of files that have no byte-order mark.
    pub encoding: Encoding,
    /// How rows become records. What it leaves open is as the model remembers it.
    pub format: RecordFormat,
    /// Reads a quoted CSV cell as one cell even if its lines look like rows, as those between two
    /// stray quotes do.
    pub trust_quotes: bool,
    /// The sheet to read of a workbook that has several with data.
    pub sheet: Option<String>,
    /// Takes a data set of the hub from the cache alone.
    pub offline: bool,
    /// Asks the hub for a newer commit of a data set than the cached one.
    pub refresh: bool,
    #[serde(skip)]
    pub(crate) rules: Rules,
}

impl DataOptions {
    /// Sets the encoding.
    pub fn with_encoding(mut self, encoding: Encoding) -> Self {
        self.encoding = encoding;
        self
    }

    /// Names the sheet of a workbook.
    pub fn with_sheet(mut self, name: impl Into<String>) -> Self {
        self.sheet = Some(name.into());
        self
    }

    /// Sets how rows become records.
    pub fn with_format(mut self, format: RecordFormat) -> Self {
        self.format = format;
        self
    }

    /// All of `source` as a plain text file is read, with `\n` line ends.
    #[doc(hidden)] // For the program's standard input.
    pub fn read_text(&self, source: impl Read) -> io::Result<String> {
        io::read_to_string(TextReader::new(source, self.encoding))
    }
}

/// Which release's reading of data applies. Only a resumed run has any but the current one.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum Rules {
    Version1,
    Version2,
    #[default]
    Current,
}
