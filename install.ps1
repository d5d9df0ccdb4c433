<#
.SYNOPSIS
Installs Potluck for this user on Windows, with a Python of its own. Run it again to upgrade.
.PARAMETER From
A release's URL or folder, a clone, or git+URL. Default: where this script is from.
.PARAMETER Join
Then run a node that joins a cluster. `potluck invite` there gives the code.
.PARAMETER Service
Run the node from each log-on, and not in this window.
.PARAMETER Train
Add what training needs, which can be several GB.
.PARAMETER Uninstall
Remove Potluck. The node's identity, settings and models stay.
#>
[CmdletBinding()]
param([string]$From, [string]$Join, [switch]$Service, [switch]$Train, [switch]$Uninstall)

& { # Its own scope, since `iex` would leave these settings in the user's session.
$ErrorActionPreference = 'Stop'
$ProgressPreference = 'SilentlyContinue' # Windows PowerShell's progress bar slows downloads tenfold.
$release='' # A release's copy of this script has its own address here.
$uvVersion = '0.14.0'
$app = Join-Path $env:LOCALAPPDATA 'Programs\Potluck'
$bin = Join-Path $app 'bin'
$uv = Join-Path $app 'uv.exe'
$venv = Join-Path $app 'venv'
$python = Join-Path $venv 'Scripts\python.exe'

# `exit` would close the window of whoever pasted the line, so failures are thrown.
function Invoke-Program([string]$Failure, [string]$Program) {
    $ErrorActionPreference = 'Continue' # Or Windows PowerShell may take any stderr for a failure.
    & $Program @args
    if ($LASTEXITCODE -ne 0) { throw $Failure }
}

function Test-Program([string]$Program) {
    $ErrorActionPreference = 'Continue'
    if (-not (Test-Path -LiteralPath $Program)) { return $false }
    & $Program @args 2>$null | Out-Host
    return $LASTEXITCODE -eq 0
}

function Get-Text([string]$Url) {
    $response = Invoke-WebRequest -UseBasicParsing $Url
    return [Text.Encoding]::UTF8.GetString($response.RawContentStream.ToArray())
}

function Get-Uv {
    if (Test-Path -LiteralPath $uv) { return }
    Write-Host 'Fetching uv, which installs Python and Potluck.'
    $base = if ($env:UV_INSTALLER_GITHUB_BASE_URL) { $env:UV_INSTALLER_GITHUB_BASE_URL } else { 'https://github.com' }
    # Engines are built for x86-64, which Windows on ARM runs too.
    $url = "$base/astral-sh/uv/releases/download/$uvVersion/uv-x86_64-pc-windows-msvc.zip"
    $archive = (Invoke-WebRequest -UseBasicParsing $url).RawContentStream
    $hash = [Security.Cryptography.SHA256]::Create().ComputeHash($archive.ToArray())
    if ([BitConverter]::ToString($hash).Replace('-', '') -ne (-split (Get-Text "$url.sha256"))[0]) {
        throw "$url doesn't match its SHA-256. Try again."
    }
    Add-Type -AssemblyName System.IO.Compression, System.IO.Compression.FileSystem
    $entry = [IO.Compression.ZipArchive]::new($archive).GetEntry('uv.exe')
    [IO.Compression.ZipFileExtensions]::ExtractToFile($entry, "$uv.partial", $true)
    Move-Item -LiteralPath "$uv.partial" $uv
}

function Get-Requirement([string]$Source) {
    if ($Source -match '^git\+|^https?:.*\.(whl|zip|tar\.gz)$') { return $Source }
    if ($Source -match '^https?:') {
        $index = Get-Text "$Source/index.html"
    } else {
        $path = (Resolve-Path -LiteralPath $Source).ProviderPath
        $Source = [Uri]::new($path).AbsoluteUri.TrimEnd('/')
        if (-not (Test-Path -LiteralPath "$path\index.html")) { return $Source }
        $index = Get-Content -Raw -LiteralPath "$path\index.html"
    }
    if ($index -notmatch 'href="(potluck-[0-9][^"]*)"') { throw "$Source/index.html lists no wheel of Potluck." }
    return "$Source/$($Matches[1])"
}

# Through the registry, since .NET's own call would expand the variables in other entries for good.
function Set-OnPath([bool]$Wanted) {
    $key = [Microsoft.Win32.Registry]::CurrentUser.CreateSubKey('Environment')
    $entries = @($key.GetValue('Path', '', 'DoNotExpandEnvironmentNames') -split ';' | Where-Object { $_ -and $_ -ne $bin })
    if ($Wanted) { $entries += $bin }
    $key.SetValue('Path', ($entries -join ';'), 'ExpandString')
    [Environment]::SetEnvironmentVariable('POTLUCK_PATH_CHANGED', $null, 'User') # This tells Explorer.
    if ($Wanted -and $bin -notin ($env:Path -split ';')) { $env:Path += ";$bin" }
}

# Windows can't replace or delete the files of a running program. Gives whether the service ran.
function Stop-Node {
    $command = [Microsoft.Win32.Registry]::GetValue('HKEY_CURRENT_USER\Software\Microsoft\Windows\CurrentVersion\Run', 'Potluck', '')
    $ours = "$command".Contains($venv)
    $running = { @(Get-Process potluck, python, pythonw -ErrorAction SilentlyContinue | Where-Object { "$($_.Path)".StartsWith($app) }) }
    if ($ours -and (& $running)) {
        Set-Content -LiteralPath (Join-Path $env:LOCALAPPDATA 'potluck\service.stop') ''
        foreach ($second in 1..120) { if (& $running) { Start-Sleep 1 } }
    }
    if (& $running) { throw 'Potluck is running. Stop it with Ctrl-C, then run this again.' }
    return $ours
}

if ($Uninstall) {
    if (Stop-Node) { Invoke-Program 'The service is still installed.' $python -m potluck service uninstall }
    Set-OnPath $false
    if (Test-Path -LiteralPath $app) { Remove-Item -Recurse -Force -LiteralPath $app }
    Write-Host "Potluck is removed. The node's identity, settings and models are kept."
    return
}

if (-not $From) { $From = if ($release) { $release } else { $PSScriptRoot } }
if (-not $From) { throw "This copy doesn't know where Potluck is. Add -From with its URL." }
$wanted = Get-Requirement $From.TrimEnd('/')
$hadService = Stop-Node
try {
    $null = [IO.Directory]::CreateDirectory($bin)
    Get-Uv
    if (-not (Test-Program $python -c pass)) {
        $before, $env:UV_PYTHON_INSTALL_DIR = $env:UV_PYTHON_INSTALL_DIR, (Join-Path $app 'python')
        $made = Test-Program $uv venv --quiet --clear --no-project --managed-python --python cpython-3.12-windows-x86_64-none $venv
        $env:UV_PYTHON_INSTALL_DIR = $before
        if (-not $made) {
            Write-Host "Python can't be downloaded, so this machine's is used."
            Invoke-Program 'There is no Python 3.11 or later. Check the network, or install one.' `
                $uv venv --quiet --clear --no-project --no-managed-python --python '>=3.11' $venv
        }
    }
    Write-Host "Installing Potluck in $app."
    $extra = if ($Train) { '[train]' } else { '' }
    Invoke-Program "Potluck wasn't installed, for the reason above." $uv pip install --quiet --no-config --no-cache `
        --compile-bytecode --python $venv --reinstall-package potluck "potluck$extra @ $wanted"
    Copy-Item -Force -LiteralPath (Join-Path $venv 'Scripts\potluck.exe') $bin
    Set-OnPath $true
    if (-not (Test-Program $python -m potluck engine)) {
        Invoke-Program 'No engine works, for the reasons above.' $python -m potluck engine install
    }
} finally {
    if ($hadService -and -not $Service) {
        $file = Join-Path $env:LOCALAPPDATA 'potluck\service.json'
        Start-Process (Join-Path $venv 'Scripts\pythonw.exe') "-P -m potluck.cli.services.windows `"$file`""
    }
}

$joining = @(if ($Join) { '--join', $Join })
if ($Service) {
    Invoke-Program "The service didn't start." $python -m potluck service install @joining
} elseif ($Join) {
    Invoke-Program 'The node failed.' $python -m potluck up @joining
} else {
    Write-Host 'Potluck is ready. Try `potluck demo`, or `potluck up`.'
}
}
