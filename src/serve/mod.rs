//! OpenAI's interface over HTTP: requests to the engine, and back.
//!
//! The engine runs on the caller's thread (`worker`), and HTTP on another (`listen`). A request
//! passes `guard` and `body`, is `Prepared` in `chat` or `completions`, and its updates become JSON
//! in `choice` and `reply`. `routes` joins these steps.

mod body;
mod calls;
mod chat;
mod choice;
mod completions;
mod config;
mod error;
mod guard;
mod listen;
mod logprobs;
mod model;
mod options;
mod reply;
mod routes;
mod server;
mod tools;
mod worker;

pub use config::ServerConfig;
pub use server::Server;
