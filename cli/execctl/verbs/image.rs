//! `image`: the root filesystems that a host keeps for this user.

use std::path::Path;
use std::process::ExitCode;

use execd_proto::text::show_line;
use execd_proto::{Error, Image, ListImages, ListImagesResult, PullImage, RemoveImage, Result};

use crate::args::Global;
use crate::pulling::{self, show_bytes};
use crate::{report, show, target};

pub const EXAMPLES: &str = "\
Examples:
  execctl image pull debian:12                      from Docker Hub, or bring it up to date
  execctl image pull oci:./task                     an OCI layout; also docker-archive:FILE and dir:PATH
  execctl --image debian:12 run -- cat /etc/issue   a run pulls what it lacks
  execctl image rm debian:12";

#[derive(clap::Subcommand)]
#[command(defer = true)]
pub enum Verb {
    /// Fetch and unpack an image, or bring it up to date
    Pull {
        /// A registry's name for it, oci:DIR[:TAG], docker-archive:FILE or dir:PATH
        #[arg(value_name = "REF")]
        name: String,
        /// Do nothing if you have it already
        #[arg(long)]
        if_missing: bool,
    },
    /// List your images
    List,
    /// Forget an image. Its files stay while another name or a workspace needs them
    Rm {
        /// Its name, or its id for all of its names
        name: String,
    },
}

impl Verb {
    pub async fn run(self, global: &Global) -> Result<ExitCode> {
        if global.policy()?.is_some() || !global.backend().is_empty() {
            return Err(Error::invalid(
                "this verb takes no policy or backend",
                "Name the image as an argument.",
            ));
        }
        let host = global.connect().await?;
        match self {
            Self::Pull { name, if_missing } => {
                let pull = PullImage { name: absolute(name)?, caller: target::caller(), if_missing };
                let (name, id) = (pull.name.clone(), global.id());
                let answer = pulling::with_progress(&host, &name, host.call_as(&id, pull)).await?;
                report::answer::<PullImage>(global.json, answer, |it: Image| say!("{}", line(&it, 0)))
            }
            Self::List => global.show::<ListImages>(host.all(ListImages::default()).await?, list),
            Self::Rm { name } => global.perform(&host, RemoveImage { name: absolute(name)? }, removed).await,
        }
    }
}

/// Another machine's `execctl stdio` resolves its own paths.
fn absolute(name: String) -> Result<String> {
    if target::is_remote() {
        return Ok(name);
    }
    execd_policy::image::absolute(&name, Path::new(""))
        .map_err(|next| Error::invalid(format_args!("{name:?} is no name of an image"), next))
}

fn line(image: &Image, width: usize) -> String {
    let (name, id) = (show_line(&image.name), show_line(image.id.get(..12).unwrap_or_default()));
    let layers = if image.layers == 1 { "layer " } else { "layers" };
    let pulled = show::time(image.pulled_ms / 1000);
    format!("{name:<width$}  {id}  {:>9}  {:>3} {layers}  {pulled}", show_bytes(image.bytes), image.layers)
}

fn list(ListImagesResult { images, pulls, .. }: ListImagesResult) -> Result<()> {
    pulls.iter().for_each(|it| note!("execctl: {}", pulling::describe(it)));
    let width = images.iter().map(|it| it.name.len()).max().unwrap_or(0);
    images.iter().try_for_each(|it| match show_line(&it.workspaces.join(", ")) {
        nobody if nobody.is_empty() => say!("{}", line(it, width)),
        workspaces => say!("{}  used by {workspaces}", line(it, width)),
    })
}

fn removed(Image { name, workspaces, .. }: Image) -> Result<()> {
    let kept = if workspaces.is_empty() { "" } else { "; its files stay for " };
    say!("removed {}{kept}{}", show_line(&name), show_line(&workspaces.join(", ")))
}
