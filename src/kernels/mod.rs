//! The fast twins of the operations in `ops`, one module for each kind of hardware.

pub(crate) mod cpu;
