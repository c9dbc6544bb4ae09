"""Find a Chromium for the page tests, or install one."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

# The first is Chromium without its window and tabs, and so takes less processor time.
NAMES = ["chromium-headless-shell", "chromium", "google-chrome", "chromium-browser"]
# Each takes processor time at every new tab. The first two are the address bar's menus,
# which are web pages, and are loaded even where there is no address bar to see.
COSTLY_FEATURES = [
    "WebUIOmniboxPopup",
    "WebUIOmniboxAimPopup",
    "SpareRendererForSitePerProcess",
]
# Chromium heeds only the last --disable-features, so ours repeats Playwright's.
PLAYWRIGHT_DISABLES = """
    AimEnabled AvoidCorsURLLoaderRestartOnRedirect AvoidUnnecessaryBeforeUnloadCheckSync
    DestroyProfileOnBrowserClose HttpsFirstBalancedModeAutoEnable HttpsUpgrades
    LensOverlay MediaRouter NetworkTimeServiceQuerying OptimizationHints PaintHolding
    PreconnectToSearch SuppressFullscreenFromUnfocusedView TcpPortRandomizationWin
    ThirdPartyStoragePartitioning
"""
FLAGS = [
    "--disable-gpu",
    "--disable-features=" + ",".join([*COSTLY_FEATURES, *PLAYWRIGHT_DISABLES.split()]),
    "--process-per-site",  # see the fixture `offline`
]


def find_or_install(playwright):
    def find():
        places = [
            os.environ.get("CHROMIUM"),
            *map(shutil.which, NAMES),
            playwright.chromium.executable_path,
        ]
        return next((place for place in places if place and Path(place).exists()), None)

    installers = [[sys.executable, "-m", "playwright", "install", "chromium"]]
    if hasattr(os, "geteuid") and os.geteuid() == 0 and shutil.which("apt-get"):
        apt = f"apt-get update && apt-get install -y --no-install-recommends {NAMES[0]}"
        installers.insert(0, ["env", "DEBIAN_FRONTEND=noninteractive", "sh", "-c", apt])
    for installer in installers:
        if not find():
            subprocess.run(installer)
    if not find():
        give_up = pytest.fail if os.environ.get("CI") else pytest.skip
        give_up(
            "The pages were NOT tested: Chromium was not found and could not be"
            " installed. Install it, or set CHROMIUM to its path."
        )
    return find()
