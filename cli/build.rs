//! Links GCC's unwinder into the programs, so that they need no library but libc.

fn main() {
    println!("cargo::rerun-if-changed=cli/build.rs");
    if std::env::var("CARGO_CFG_TARGET_ENV").is_ok_and(|env| env == "gnu") {
        // std names libgcc_s later on the line. With all of this before it, the linker drops that as unneeded.
        println!("cargo::rustc-link-lib=static:-bundle,+whole-archive=gcc_eh");
    }
}
