//! The flags that say how to read data.

use rotary_lm::{DataOptions, Encoding};

#[derive(clap::Args)]
pub struct DataFlags {
    /// The encoding of data that has no byte-order mark, such as cp1252, utf-16le or shift_jis.
    #[arg(long, value_name = "NAME", default_value_t)]
    encoding: Encoding,
}

impl DataFlags {
    pub fn options(&self) -> DataOptions {
        DataOptions::default().with_encoding(self.encoding)
    }
}
