// scripts/page.js makes this module from the folder `page`. As code, the page survives any bundler of an application.
export const script: string;
export const styles: string;
