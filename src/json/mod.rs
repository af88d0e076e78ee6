//! JSON as Python reads it, and typed access to an object's keys.

mod exact;
mod fields;
#[cfg(feature = "text")]
mod python;

#[cfg(feature = "text")]
pub(crate) use exact::{
    from_digits, long_integer, parse, replace_long_integers, round_long_integers, to_string,
};
pub(crate) use fields::{Fields, required};
#[cfg(feature = "text")]
pub(crate) use python::parse_python;
#[cfg(feature = "serve")]
pub(crate) use python::parse_python_calls;
