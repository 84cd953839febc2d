//! Black-box tests of the library on a socketpair and of the real programs. One binary, so it links once.

mod harness;

mod agent;
mod backends;
mod branches;
mod cell;
mod clients;
mod commands;
mod docs;
mod editing;
mod errors;
mod files;
mod find;
mod grants;
mod history;
mod host;
mod images;
mod in_place;
mod integrations;
mod limits;
mod mcp;
mod network;
mod policy;
mod project;
mod protocol;
mod remote;
mod repo;
mod secrets;
mod service;
mod walls;
